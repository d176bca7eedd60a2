"""An adapter need only be on host 0's disk: its files go ahead of the first plan that loads it."""

import shutil
from collections import OrderedDict
from collections.abc import Collection, Iterator
from pathlib import Path

from msgspec import structs

from jaxserve.files import adapter_files
from jaxserve.protocol.host_messages import AdapterPiece, DropAdapter
from jaxserve.protocol.messages import Adapter

_KEPT = 16
_PIECE_BYTES = 4 << 20


class SentAdapters:
    """On host 0: which adapters the others hold."""

    def __init__(self) -> None:
        self._stamps: OrderedDict[bytes, None] = OrderedDict()

    def provide(self, adapters: Collection[Adapter]) -> Iterator[AdapterPiece | DropAdapter]:
        for adapter in adapters:
            if adapter.stamp not in self._stamps:
                for filename in adapter_files.CONFIG, adapter_files.WEIGHTS:
                    with Path(adapter.folder, filename).open("rb") as file:
                        while content := file.read(_PIECE_BYTES):
                            yield AdapterPiece(stamp=adapter.stamp, filename=filename, content=content)
                if not adapter_files.is_unchanged(adapter.folder, adapter.stamp):
                    raise ValueError(f"The adapter in {adapter.folder} has changed since the request was admitted.")
            self._stamps[adapter.stamp] = None
            self._stamps.move_to_end(adapter.stamp)
        while len(self._stamps) > max(_KEPT, len(adapters)):
            yield DropAdapter(stamp=self._stamps.popitem(last=False)[0])


class ReceivedAdapters:
    """On another host: its copies."""

    def __init__(self, scratch: str) -> None:
        self._scratch = Path(scratch)

    def take(self, message: AdapterPiece | DropAdapter) -> None:
        folder = self._scratch / message.stamp.hex()
        if isinstance(message, DropAdapter):
            shutil.rmtree(folder)
            return
        folder.mkdir(exist_ok=True)
        with (folder / Path(message.filename).name).open("ab") as file:
            file.write(message.content)

    def copy_of(self, adapter: Adapter) -> Adapter:
        folder = str(self._scratch / adapter.stamp.hex())
        return structs.replace(adapter, folder=folder, stamp=adapter_files.stamp(folder))
