from mmloss_ext.commands.train import run_training

if __name__ == '__main__':
    run_training()
