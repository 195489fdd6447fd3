from mmloss_ext.commands.check import main

if __name__ == '__main__':
    main()
