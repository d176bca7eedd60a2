"""A folder of links to a model's files, which can be deleted or overwritten at no cost to the files themselves."""

import random
import shutil
from pathlib import Path

from jaxserve.config import EngineArgs
from jaxserve.files.model_files import ModelFiles


class ModelLinks:
    def __init__(self, args: EngineArgs, folder: Path) -> None:
        """Downloads the model, if need be."""
        files = ModelFiles.find(args.model, revision=args.revision, download_dir=args.download_dir)
        if files.repository and args.load_format != "dummy":
            for name in files.weight_files():
                files.fetch(name)
        self.folder = folder
        self._originals = list(Path(files.folder).iterdir())
        self.restore()

    def delete(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)  # It follows no link.

    def overwrite(self) -> None:
        self.delete()
        self.folder.mkdir()
        for original in self._originals:
            (self.folder / original.name).write_bytes(random.randbytes(4096))

    def restore(self) -> None:
        self.delete()
        self.folder.mkdir()
        for original in self._originals:
            (self.folder / original.name).symlink_to(original)
