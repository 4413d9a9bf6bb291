"""Makes Triton's interpreter refuse a load or store outside the kernel's tensors."""

import torch
from triton.runtime import interpreter


def _storages(value):
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        yield storage.data_ptr(), storage.data_ptr() + storage.nbytes()
    elif isinstance(value, tuple):
        for item in value:
            yield from _storages(item)


def enforce(monkeypatch):
    storages = []
    run = interpreter.InterpretedFunction.run

    def record_and_run(self, *args, **options):
        storages[:] = _storages(args)
        return run(self, *args, **options)

    def checked(name, mask_at):
        access = getattr(interpreter.InterpreterBuilder, name)

        def check_and_access(self, pointers, *args, **options):
            touched = pointers.data[args[mask_at].data.astype(bool).reshape(pointers.data.shape)]
            if touched.size:
                low, high = int(touched.min()), int(touched.max())
                assert any(start <= low and high < end for start, end in storages), "out of bounds"
            return access(self, pointers, *args, **options)

        monkeypatch.setattr(interpreter.InterpreterBuilder, name, check_and_access)

    monkeypatch.setattr(interpreter.InterpretedFunction, "run", record_and_run)
    checked("create_masked_load", 0)
    checked("create_masked_store", 1)
