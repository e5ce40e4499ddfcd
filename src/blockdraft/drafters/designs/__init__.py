"""The drafter designs, one in each file."""

from blockdraft.drafters.designs.dflash import DFlash
from blockdraft.drafters.designs.dflash2 import DFlash2
from blockdraft.drafters.designs.dspark import DSpark
from blockdraft.drafters.designs.relay import Relay

DESIGNS = {design.name: design for design in (DFlash(), DFlash2(), DSpark(), Relay())}
BY_ARCHITECTURE = {name: design for design in DESIGNS.values() for name in design.architectures}
