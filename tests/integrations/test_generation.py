"""`generate` on ranks whose prompts and lengths differ, against the stock model."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import transformers

import overlap
from overlap.errors import ExchangeError
from overlap.integrations.hf import generation
from tests.integrations.families import TEXT, stock
from tests.integrations.test_lora import adapted
from tests.ranks import new_runtime, shared_runtime


def first_token(prompt, **options):
    return int(stock("qwen3_moe").generate(prompt, max_new_tokens=1, **options)[0, -1])


def cases(rank):
    """Each has its options, and whether it needs a join."""
    guided = {"guidance_scale": 1.5}
    ends_early = {"eos_token_id": first_token(TEXT[:1, :4], **guided), "max_new_tokens": 4}
    static = {"cache_implementation": "static"}
    return [
        ({"max_new_tokens": 2 + rank, "guidance_scale": 1.0}, False),
        ({**static, "max_new_tokens": 3}, False),
        ({**static, "max_new_tokens": 2 + 2 * rank}, True),
        ({**static, "max_length": 13}, True),
        ({"cache_implementation": "sliding_window", "max_new_tokens": 2 + 2 * rank}, True),
        ({"assistant_model": stock("olmoe"), "max_length": 13}, True),
        ({"generation_config": transformers.GenerationConfig(**guided, **ends_early)}, True),
        ({"prefill_chunk_size": 4, "max_new_tokens": 2}, True),
    ]


def generates(kind):
    with new_runtime(device="cpu", timeout=20) as runtime:
        if kind == "lora":
            reference, model = (adapted("qwen3_moe", "both", one) for one in (None, runtime))
        else:
            reference, model = stock("qwen3_moe"), overlap.parallelize(stock("qwen3_moe"), runtime)
        if kind != "plain":
            overlap.fully_shard(model, runtime)
        prompt = TEXT[runtime.rank, None, : 4 + 7 * runtime.rank]
        for options, joins in cases(runtime.rank):
            with mock.patch.object(generation, "join", wraps=overlap.join) as join:
                got = model.generate(prompt, **options)
            assert got.tolist() == reference.generate(prompt, **options).tolist(), options
            assert join.called == joins, options
        model(TEXT, labels=TEXT).loss.backward()


@pytest.mark.parametrize("kind", ["plain", "sharded", "lora"])
@pytest.mark.quick(kind="lora")
def test_options_that_make_other_passes_than_one_a_token(pools, kind):
    pools(2, "cpu").run(generates, kind)


def spread_assistant():
    models = [stock(family) for family in ("qwen3_moe", "olmoe")]
    want = models[0].generate(TEXT[:1], assistant_model=models[1], max_new_tokens=4)
    with new_runtime(device="cpu", timeout=20) as runtime:
        model, assistant = (overlap.parallelize(one, runtime) for one in models)
        got = model.generate(TEXT[:1], assistant_model=assistant, max_new_tokens=4)
        assert got.tolist() == want.tolist()
        with pytest.raises(ExchangeError, match="out of step inside"):
            model.generate(TEXT[:1], assistant_model=assistant, max_new_tokens=1 + 5 * runtime.rank)


def test_an_assistant_with_spread_experts_needs_ranks_that_do_the_same(pools):
    pools(2, "cpu").run(spread_assistant)


def evaluates(out):
    """Rank 0's sequence ends at its first token."""
    with new_runtime(device="cpu", timeout=20) as runtime:
        model = overlap.parallelize(stock("qwen3_moe"), runtime)
        model.generation_config.update(eos_token_id=first_token(TEXT[:1]), max_new_tokens=4)
        args = transformers.Seq2SeqTrainingArguments(
            str(out), use_cpu=True, predict_with_generate=True, per_device_eval_batch_size=1
        )
        trainer = overlap.adapt_trainer(transformers.Seq2SeqTrainer)(model, args)
        return trainer.predict([{"input_ids": row} for row in TEXT[:2]]).predictions[:, 12].tolist()


def test_a_seq2seq_trainer_keeps_its_ranks_in_step(pools, tmp_path):
    want = [first_token(row[None]) for row in TEXT[:2]]
    assert pools(2, "cpu").run(evaluates, tmp_path) == [want] * 2


def infers_first(joins):
    runtime, reference = shared_runtime(device="cpu"), stock("qwen3_moe")
    model = overlap.fully_shard(overlap.parallelize(stock("qwen3_moe"), runtime), runtime)
    with torch.inference_mode(), overlap.join(model) if joins else nullcontext():
        torch.testing.assert_close(model(TEXT).logits, reference(TEXT).logits)


@pytest.mark.parametrize("joins", [False, True])
def test_a_sharded_models_first_call_may_be_in_inference_mode(pools, joins):
    pools(2, "cpu").run(infers_first, joins)
