"""datasets, with the pyarrow, pandas, fsspec and numpy beneath it."""

from __future__ import annotations

from . import device, environ
from .context import Context, Details, require


def parquet(context: Context) -> Details:
    """A dataset is mapped, written to parquet, loaded from there and batched onto the device."""
    environ.offline(context.work)
    import datasets
    import torch

    path, count = str(context.work / "rows.parquet"), 16
    rows = datasets.Dataset.from_dict({"n": list(range(count)), "text": [f"row {n}" for n in range(count)]})
    rows.map(lambda batch: {"ids": [[n, n * n] for n in batch["n"]]}, batched=True).to_parquet(path)
    loaded = datasets.load_dataset("parquet", data_files=path, split="train").shuffle(seed=0).sort("n")
    require(list(loaded.to_pandas()["text"]) == list(rows["text"]), "the text changed on its way to pandas")
    batches = torch.utils.data.DataLoader(loaded.with_format("torch", columns=["ids"]), batch_size=4)
    found = torch.cat([batch["ids"].to(device.start(context)) for batch in batches]).tolist()
    require(found == [[n, n * n] for n in range(count)], f"the rows came back from parquet as {found}")
    return {"rows": count}
