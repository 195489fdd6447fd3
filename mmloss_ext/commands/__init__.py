"""The `mmloss` command. Each subcommand is a function that parses its own arguments."""

import argparse
import sys
from pkgutil import resolve_name

from ..version import __version__

# Imported lazily: most require mmseg or mmdet, and `mmloss benchmark` must run with torch alone.
COMMANDS = {
    'demo': ('commands.demo:main', 'train a segmentor and a detector on synthetic data'),
    'train': ('commands.train:run_training', 'train a segmentor or a detector'),
    'test': ('commands.evaluate:main', 'evaluate a checkpoint'),
    'check': ('commands.check:main', 'find errors in a config, without its data'),
    'show': ('commands.show:main', 'visualize mining on the highest-loss images'),
    'audit': ('commands.audit:main', 'find wrong labels with a trained model'),
    'compare': ('commands.compare:main', 'train several configs over seeds, and compare them'),
    'list': ('commands.listing:main', 'list the class names that configs can use'),
    'plot': ('commands.plot:main', 'plot focal curves or the box regression simulation'),
    'class-weights': ('commands.class_weights:main', 'compute class weights from the labels'),
    'benchmark': ('benchmark.cli:main', 'time the fused losses against baselines'),
}


def main() -> None:
    command_list = '\n'.join(f'  {name:<15}{summary}' for name, (_, summary) in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog='mmloss',
        usage='mmloss COMMAND ...',
        description=f'commands, each with its own --help:\n{command_list}',
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument('--version', action='version', version=__version__)
    parser.add_argument('command', choices=COMMANDS, metavar='COMMAND', help=argparse.SUPPRESS)
    name = parser.parse_args(sys.argv[1:2] or ['--help']).command
    sys.argv[:2] = [f'mmloss {name}']
    resolve_name(f'mmloss_ext.{COMMANDS[name][0]}')()
