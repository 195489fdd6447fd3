from mmloss_ext.benchmark.cli import main

if __name__ == '__main__':
    main()
