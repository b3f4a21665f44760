"""From a recipe to a stream. Nothing is tokenized until a row is read."""

import logging
from collections import Counter
from functools import partial

from msgspec.structs import replace

from prebake import files
from prebake.builder.executors import check_executor
from prebake.builder.inputs import find_inputs
from prebake.builder.order import named_strands, recipe_weights, strand_shares, trained_sources
from prebake.builder.output import reserve
from prebake.builder.plan import Plan, announce, make_plan
from prebake.builder.publish import holds_another_recipe, store_tokenizer
from prebake.builder.screening import announce_test_sets
from prebake.errors import UsageError, suggestion
from prebake.identity import stated
from prebake.loading.order import RowOrder
from prebake.recipe.schema import SPLITS, Recipe, Split
from prebake.recipe.values import check_stages, format_size
from prebake.runtime.rank import is_first_rank
from prebake.streaming.protocol.pools import DEFAULT_WINDOW, GROWN, Strand, Stream
from prebake.streaming.reader.held_out import held_out_order
from prebake.streaming.reader.inputs import BuilderSupply
from prebake.streaming.reader.listing import SharedListing
from prebake.streaming.reader.order import StreamOrder


def start_stream(recipe: Recipe, cache: str, split: Split, limit: int | None, workers: int | None) -> RowOrder:
    """The order of a recipe's rows, which are built in `cache` as they are read. It holds at most `limit` bytes."""
    check_executor("local", workers)
    check_split(split)
    refuse_borrowing(recipe)
    if files.is_remote(cache):
        raise UsageError(
            f"A stream's cache must be a folder on a mounted disk, not {files.display(cache)}.\n"
            "Name such a folder. To keep the tokens in a bucket, run prebake prepare into it and use prebake.follow."
        )
    with SharedListing(cache, recipe, split) as listing:
        order = _open(recipe, cache, split, limit, workers, listing)
        listing.keep_for(order)
    return order


def _open(
    recipe: Recipe, cache: str, split: Split, limit: int | None, workers: int | None, listing: SharedListing
) -> RowOrder:
    inputs = find_inputs(recipe, output=cache)
    reserve(cache)
    if (agreed := listing.agree(inputs.files)) != inputs.files:
        inputs = find_inputs(recipe, agreed, output=cache)
    plan = make_plan(inputs)
    supply = BuilderSupply(cache, inputs, plan, workers, limit, listing.left_out)
    stream = stream_of(recipe, supply.key)
    if split == "train" and limit is not None:
        _check_limit(limit, stream, plan)
    tokenizer = store_tokenizer(cache, plan.settings.tokenizer).used_by(stated(plan.settings.recipe))
    if split == "validation":
        return held_out_order(supply, recipe.rows.num_rows)
    if is_first_rank():
        announce(inputs, plan)
        announce_test_sets(plan.settings.screen, None)
        if holds_another_recipe(cache, plan.settings):
            logging.getLogger("prebake").warning(
                f"{files.display(cache)} holds the finished dataset of another recipe. This stream leaves it in place, "
                "so prebake.open will still give that one. To replace it, run prebake prepare."
            )
    return StreamOrder(supply, stream, tokenizer, partial(held_out_order, supply, None))


def check_split(split: Split) -> None:
    if split not in SPLITS:
        raise UsageError(f"There is no split {split!r}. {suggestion(str(split), SPLITS)}")


def refuse_borrowing(recipe: Recipe) -> None:
    if borrowing := next((source for source in recipe.sources if source.prepared), None):
        raise UsageError(
            f'Source "{borrowing.name}" is a prepared dataset, which a stream cannot take.\n'
            "Prepare this recipe, which tokenizes only its other sources, and open the result."
        )


def stream_of(recipe: Recipe, inputs_key: str) -> Stream:
    """What decides the pools of a recipe, whoever builds them. Refuses a recipe that cannot be streamed."""
    if recipe.dedupe:
        raise UsageError(
            "A stream or a follower cannot deduplicate across the corpus: it reads its first rows before the rest "
            "exists.\nPrepare this recipe and open the result, or leave out dedupe. decontaminate works in both."
        )
    weights, trained = recipe_weights(recipe), list(trained_sources(recipe))
    check_stages(recipe.rows.stages, [source.name for source in recipe.sources], "row settings")
    if recipe.rows.stages and not weights:
        raise UsageError(
            "A stream with stages needs a weight on every source, since sources without weights share their pools.\n"
            "Give each source the weight that it has before the first stage."
        )
    if not all(named_strands(trained, [mix]) for mix in (weights, *(stage.weights for stage in recipe.rows.stages))):
        raise UsageError("No source of this recipe has a share to train on. Check its weights and its validation.")
    strands = tuple(Strand(*shares) for shares in strand_shares(recipe))
    # What only says where the rows end, or how strands are dealt, leaves the pools as they are.
    pooling = replace(recipe.rows, epochs=1, num_rows=None, epoch_end="all", mix_by="tokens", stages=())
    return Stream(inputs_key, pooling, strands, recipe.unit_size)


def _check_limit(limit: int, stream: Stream, plan: Plan) -> None:
    """Refuse now what would fail hours later. A shard is about as large as its input; the builder checks exactly."""
    sizes: Counter[int] = Counter()
    for task in plan.tasks:
        sizes[task.source] += task.size * task.scale
    one = following = 0  # a pool of every strand, and the largest that comes after one
    for number, strand in enumerate(stream.strands):
        whole = sum(sizes[source] for source in strand.sources)
        pool = min(whole, max(stream.pool_size(number, GROWN), stream.unit_size))
        one, following = one + pool, max(following, min(pool, whole - pool))
    tokenizer = sum(map(len, plan.settings.tokenizer.files.values()))
    if limit < tokenizer + one + following:
        window = stream.settings.shuffle_window or DEFAULT_WINDOW
        way_out = f"Raise cache_limit to {format_size(tokenizer + 3 * max(one, 100_000))}"
        if (fitting := (limit - tokenizer) / 3) >= stream.unit_size * len(stream.strands):
            way_out += f", or lower shuffle_window to {format_size(fitting)}"
        elif (least := tokenizer + 3 * stream.unit_size * len(stream.strands)) < tokenizer + 3 * one:
            way_out += f", or to {format_size(least)} with a shuffle_window of {format_size(stream.unit_size)}"
        raise UsageError(
            f"cache_limit is {format_size(limit)}, too small for a shuffle_window of {format_size(window)}: the cache "
            f"must hold the tokenizer, the pool being read and the next.\n{way_out}."
        )
