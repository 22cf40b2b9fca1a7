"""What `import pykeops` finds after `redux.install_as_pykeops()`. It replaces itself with the stand-in."""

from redux.compat.modules import register

register("pykeops")
