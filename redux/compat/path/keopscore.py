"""What `import keopscore` finds after `redux.install_as_pykeops()`. It puts the real stand-in in its own place."""

from redux.compat.modules import register

register("keopscore")
