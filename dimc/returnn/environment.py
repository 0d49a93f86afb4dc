"""Sets the process up as a config expects it, but only while the config's code runs."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from dimc.frontend.compat.behavior import behaving
from dimc.frontend.core.arithmetic import broadcasting
from dimc.returnn.config import ReturnnConfig, behavior_of, global_config_ctx
from dimc.returnn.standins import StandInFinder, is_returnn
from dimc.support.imports import importing_sources, is_users

_lock = threading.RLock()  # Imports belong to the whole process.


class ConfigEnvironment:
    """The scope in which a config runs.

    It keeps the stand-ins and the user's modules that the config has imported, and what it has put on the path.
    """

    def __init__(self, folder: str) -> None:
        self.config = ReturnnConfig()
        self._modules: dict[str, ModuleType] = {}
        self._paths = [folder]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Enter the config's environment: its modules, its options and its behaviour.

        RETURNN's operators combine tensors of any dims, and so do dimc's here.
        """
        behavior = behavior_of(self.config)
        with _lock, self._importing(), global_config_ctx(self.config), behaving(behavior), broadcasting():
            yield

    @contextmanager
    def _importing(self) -> Iterator[None]:
        """Let imports of RETURNN find dimc's stand-ins.

        A RETURNN that is installed, or even imported, is hidden meanwhile.
        """
        hidden = {name: sys.modules.pop(name) for name in [*sys.modules] if is_returnn(name) or name in self._modules}
        outside = {*sys.modules}
        paths = [*sys.path]
        sys.modules.update(self._modules)
        sys.path[:0] = self._paths
        sys.meta_path.insert(0, finder := StandInFinder())
        try:
            with importing_sources():
                yield
        finally:
            sys.meta_path.remove(finder)
            self._paths = [each for each in sys.path if each not in paths]
            sys.path[:] = paths
            own = [name for name in sys.modules.keys() - outside if is_returnn(name) or is_users(sys.modules[name])]
            self._modules = {name: sys.modules.pop(name) for name in own}
            sys.modules.update(hidden)
