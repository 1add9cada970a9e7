"""Print the requirements of one of the installed package's extras, for pip."""

import sys
from importlib.metadata import requires

from packaging.requirements import Requirement

for line in requires("anybit") or []:
    requirement = Requirement(line)
    if requirement.marker and requirement.marker.evaluate({"extra": sys.argv[1]}):
        extras = f"[{','.join(requirement.extras)}]" if requirement.extras else ""
        print(f"{requirement.name}{extras}{requirement.specifier}")
