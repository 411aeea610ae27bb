"""A package that claims to come from another machine."""

import json
import zipfile


def relabelled(package, folder, **machine):
    foreign = folder / "foreign.pt2"
    with zipfile.ZipFile(package.path) as source, zipfile.ZipFile(foreign, "w") as copy:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("wrapper_metadata.json"):
                content = json.dumps(json.loads(content) | machine)
            copy.writestr(name, content)
    return foreign
