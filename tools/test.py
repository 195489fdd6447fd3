from mmloss_ext.commands.evaluate import main

if __name__ == '__main__':
    main()
