import sys

from launcher.config.parser import parse_config
from launcher.serve.server import serve

serve(parse_config(sys.argv[1:]), "devtools.emulator.node")
