"""How fast is a profile's model here, and how much memory does each kind of work take? A few minutes on a 3B model.

Each kind of work runs once, on real text, in a batch as large as the profile allows. The time is processor time, so
other programs hardly disturb it. The memory is the process's peak, and includes the mapped file of the weights.
With dtype=int8, the same texts are also read in float32, to show what the rounding gains and what it costs.
"""

import itertools
import resource
import sys
import time
from collections.abc import Callable
from random import Random
from typing import Any

import pandas as pd
import torch
from harness import Child, in_child, main

from ncm_lib.atlas.corpus import shipped_pairs
from ncm_lib.atlas.pushes import _ROWS, CHOOSING_PROMPTS
from ncm_lib.atlas.saes import choose_layers, train_sae
from ncm_lib.core.models import model_for
from ncm_lib.core.models.generation import Generator
from ncm_lib.core.models.hooks import Reader, adding, answer_scores, length_batches
from ncm_lib.core.models.loaded import checksums
from ncm_lib.core.models.recording import encode_items
from ncm_lib.core.models.upper import Upper
from ncm_lib.core.settings import Settings, dtype_for
from ncm_lib.core.statistics.stats import Estimate, mean_interval, result_table, row
from ncm_lib.core.statistics.verdicts import Row
from ncm_lib.core.store.files import Artefact
from ncm_lib.core.store.stages import Store, stage
from ncm_lib.core.text.sources import subject_identity

NEW_TOKENS = 3
SAE_STEPS = 20
COMPARED_TEXTS = 12


def measured(name: str, tokens: int, work: Callable[[], Any], rows: list[Row]) -> Any:
    "Do the work, and add its speed and the peak memory so far to the rows."
    start = time.process_time()
    result = work()
    seconds = time.process_time() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    speed = ("tokens_a_second", tokens / seconds) if tokens else ("seconds", seconds)
    for metric, value in (speed, ("peak_gb_so_far", peak)):
        rows.append(row(name, metric, Estimate(value, n=tokens or 1)))
    return result


def use_model(work: Artefact, settings: Settings) -> list[Row]:
    rows: list[Row] = []
    model = measured("loading", 0, lambda: model_for(settings), rows)
    layers = choose_layers(len(model.blocks), settings)
    items = list(encode_items(model, pd.DataFrame(Random(0).sample(shipped_pairs(), 200))).values())
    lengths = [len(item.ids) - item.content for item in items]
    batches = length_batches(lengths, settings.batch_tokens)
    batch, read = batches[len(batches) // 2], Reader(model, items, layers)
    read([items[0].cut(1)])  # the first pass also computes the opening that all texts share
    tokens = sum(lengths[i] for i in batch)
    streams = measured("reading to the last mapped layer", tokens, lambda: read([items[i] for i in batch]), rows)
    work.write("stream.safetensors", {"stream": streams[layers[-1]].cpu().numpy()})

    item, shift = items[0].cut(settings.scored_tokens), torch.zeros(model.width, device=model.device)
    edits = [{layers[0]: adding(shift.requires_grad_())}]
    measured("a gradient", len(item.ids), lambda: answer_scores(model, item, edits).sum().backward(), rows)

    pushes = torch.zeros(1, _ROWS, len(layers), model.width, device=model.device)
    push, prompt = Generator(model, layers, _ROWS), model.encode.prompt(CHOOSING_PROMPTS[0])
    tokens = len(prompt) + _ROWS * NEW_TOKENS
    measured("writing under pushes", tokens, lambda: push([prompt], NEW_TOKENS, pushes), rows)

    words = itertools.cycle(" ".join(pair.answer for pair in shipped_pairs()[:100]).split())
    prompts = [model.encode.prompt(" ".join(itertools.islice(words, 20))) for _ in range(settings.generation_rows)]
    answer = Generator(model, layers, settings.generation_rows)
    tokens = sum(len(each) - model.encode.opening + NEW_TOKENS for each in prompts)
    measured("answering questions", tokens, lambda: answer(prompts, NEW_TOKENS), rows)
    measured("hashing the weights", 0, lambda: checksums(model.network), rows)
    return rows


def train_one_sae(work: Artefact, settings: Settings) -> list[Row]:
    "A few steps, on the batch that was read, repeated to the size of the whole training text. No model is loaded."
    import sae_lens  # noqa: F401  so that its import is not timed

    sample, rows = torch.tensor(work.read("stream.safetensors")["stream"]), list[Row]()
    stream = sample[torch.arange(settings.sae_tokens) % len(sample)]
    tokens = SAE_STEPS * settings.sae_batch
    brief = settings.changed(sae_epochs=tokens / len(stream))
    measured("training an SAE, without the model", tokens, lambda: train_sae(stream, 0, brief), rows)
    return rows


def read_whole(settings: Settings) -> tuple[list[torch.Tensor], list[torch.Tensor], float]:
    "For some texts: the log-probabilities, and the stream at the last mapped layer, in each answer; and the seconds."
    model = model_for(settings)
    layer = choose_layers(len(model.blocks), settings)[-1]
    pairs = pd.DataFrame(Random(1).sample(shipped_pairs(), COMPARED_TEXTS))
    items = [item.cut(24) for item in encode_items(model, pairs).values()]
    tree = Upper(model, -1, settings.batch_tokens)
    model.network(torch.tensor([items[0].ids[:2]]))  # the first pass rounds the weights
    start = time.process_time()
    with torch.no_grad():
        states = list(tree.states(items, [layer]))
    return [each.log_p for each in states], [each.streams[0] for each in states], time.process_time() - start


def compare_with_float32(work: Artefact, settings: Settings) -> list[Row]:
    "Each measure is a mean over one text's tokens, and then over the texts."
    if dtype_for(settings.model, settings) != "int8":
        return []
    exact, exact_streams, exact_seconds = read_whole(settings.changed(dtype="float32"))
    rough, rough_streams, rough_seconds = read_whole(settings)
    predictions, streams = list(zip(exact, rough, strict=True)), zip(exact_streams, rough_streams, strict=True)
    measures = {
        "kl_divergence": [(p.exp() * (p - q)).sum(1) for p, q in predictions],
        "same_top_token": [(p.argmax(1) == q.argmax(1)).float() for p, q in predictions],
        "stream_error": [(a - b).norm(dim=1) / a.norm(dim=1) for a, b in streams],
    }
    rows = [row("int8 against float32", "times_as_fast", Estimate(exact_seconds / rough_seconds, n=1))]
    for name, by_text in measures.items():
        rows.append(row("int8 against float32", name, mean_interval([each.mean().item() for each in by_text])))
    return rows


CHILDREN: list[Child] = [use_model, train_one_sae, compare_with_float32]


@stage(
    "footprint",
    reads="model dtype batch_tokens generation_rows layer_count layer_depth sae_tokens sae_latents sae_active".split(),
    packages=["torch", "transformers"],
    identity=subject_identity,
)
def footprint_stage(settings: Settings, store: Store, out: Artefact) -> None:
    "Measure the speed and the peak memory of each kind of work on a profile's model."
    rows = []
    for child in CHILDREN:
        (out.folder / "work" / "found.json").unlink(missing_ok=True)
        rows += in_child(child, Artefact(out.folder / "work", sealed=False), settings)[0]
    out.write("tables/footprint.parquet", result_table(rows, settings, dataset="the shipped corpus"))


if __name__ == "__main__":
    sys.exit(main(footprint_stage, CHILDREN))
