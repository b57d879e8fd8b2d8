"""`epifuse comfyui`: puts the nodes where ComfyUI looks for them."""

import sys
from pathlib import Path

_LOADER = """# Written by `epifuse comfyui`. Delete this file to remove the nodes.
from epifuse.compat.comfyui import NODE_CLASS_MAPPINGS, NODE_DISPLAY_NAME_MAPPINGS
"""


def install(folder: Path) -> int:
    nodes = folder / "custom_nodes"
    if not nodes.is_dir():
        print(f"{folder} is not ComfyUI's folder: it has no custom_nodes.", file=sys.stderr)
        return 2
    (nodes / "epifuse_nodes.py").write_text(_LOADER, encoding="utf-8")
    print("Installed. Restart ComfyUI, and add the nodes Epifuse Model and Epifuse VAE.")
    return 0
