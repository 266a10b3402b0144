"""Whoever calls a model that was patched with `indexer_loss`, its indexers learn, or training raises."""

from types import MethodType

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from transformers import DataCollatorForSeq2Seq, PreTrainedTokenizerFast, Trainer, TrainingArguments
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.trainer.utils import add_fused_lm_head

from hmops.integrations.transformers import IndexerLossLogger, patch
from tests.integrations.tiny import VOCABULARY, batch, gradients
from tests.integrations.zoo import compiled, shallow
from tests.repeats import repeats

WORDS = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="2"))
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=WORDS, pad_token="0", eos_token="1")
ONE_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "use_cpu": True, "bf16": False}
ONE_STEP |= {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "gradient_checkpointing": False}


def sample(length, labels):
    tokens = torch.randint(3, VOCABULARY, (length,), generator=torch.Generator().manual_seed(length)).tolist()
    return {"input_ids": tokens, "labels": [-100] * (length - labels) + tokens[-labels:]}


SAMPLES = [sample(40, 3), sample(9, 8), sample(25, 5), sample(14, 12)]


def learner(stage="sparse", kind="deepseek_v32"):
    return patch(shallow(kind)[1], indexer_loss=stage)


def step_of(trainer):
    """How far one step moves each parameter that learns."""
    learning = {name: parameter for name, parameter in trainer.model.named_parameters() if parameter.requires_grad}
    before = {name: parameter.detach().clone() for name, parameter in learning.items()}
    trainer.train()
    return {name: parameter.detach() - before[name] for name, parameter in learning.items()}


def plain_trainer(model, folder, **options):
    arguments = TrainingArguments(folder, per_device_train_batch_size=4, **ONE_STEP | options)
    return Trainer(model, arguments, DataCollatorForSeq2Seq(TOKENIZER), Dataset.from_list(SAMPLES))


def with_lora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["wq_b", "q_b_proj"], init_lora_weights=False))


@pytest.mark.parametrize(
    ("stage", "wrap", "micro_batches", "options"),
    [
        ("sparse", None, 1, {}),
        ("dense", None, 4, {"gradient_checkpointing": True}),
        ("sparse", with_lora, 2, {"padding_free": True, "max_length": None}),
    ],
    ids=["whole", "accumulated", "packed-lora"],
)
def test_a_step_of_sft_trainer_is_one_of_trainer(stage, wrap, micro_batches, options, tmp_path):
    ours, theirs = (wrap(learner(stage)) if wrap else learner(stage) for _ in range(2))
    sizes = {"per_device_train_batch_size": 4 // micro_batches, "gradient_accumulation_steps": micro_batches}
    config = SFTConfig(tmp_path, router_aux_loss_coef=0.0, logging_steps=1, **ONE_STEP | sizes | options)
    plain = plain_trainer(theirs, tmp_path, logging_steps=1)
    trainer = SFTTrainer(ours, config, train_dataset=Dataset.from_list(SAMPLES), processing_class=TOKENIZER)
    trainer.add_callback(IndexerLossLogger())
    found = step_of(trainer)
    assert_close(found, step_of(plain), rtol=1e-4, atol=1e-6)
    logged, expected = trainer.state.log_history[0], plain.state.log_history[0]
    assert logged["loss"] + logged["indexer_loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert all(change.any() for name, change in found.items() if "indexer" in name)


def test_the_indexers_learn_under_dpo(tmp_path):
    pairs = Dataset.from_list([{"prompt": "5", "chosen": "6", "rejected": "7"}])
    config = DPOConfig(tmp_path, **ONE_STEP)
    trainer = DPOTrainer(learner(), learner(None), config, train_dataset=pairs, processing_class=TOKENIZER)
    assert all(change.any() for name, change in step_of(trainer).items() if "indexer.w" in name)


def test_the_indexers_learn_under_grpo_and_change_no_other_gradient(tmp_path):
    def step(stage):
        config = GRPOConfig(
            tmp_path, num_generations=2, per_device_train_batch_size=4, max_completion_length=8, **ONE_STEP
        )
        return step_of(
            GRPOTrainer(
                learner(stage, "deepseek_v4"),
                reward_funcs=lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids],
                args=config,
                train_dataset=Dataset.from_dict({"prompt": ["5", "6"]}),
                processing_class=TOKENIZER,
            )
        )

    with_loss, without = step("sparse"), step(None)
    for name in [name for name in without if "indexer" in name]:
        assert with_loss.pop(name).any()
        assert not without.pop(name).any()
    assert_close(with_loss, without)


def test_the_logger_needs_the_loss(tmp_path):
    trainer = plain_trainer(learner(None), tmp_path)
    trainer.add_callback(IndexerLossLogger())
    with pytest.raises(ValueError, match="not patched with indexer_loss"):
        trainer.train()


def test_label_smoothing_says_what_to_do(tmp_path):
    with pytest.raises(RuntimeError, match=r"Add `outputs\.indexer_loss` to the loss"):
        plain_trainer(learner(), tmp_path, label_smoothing_factor=0.1).train()


def test_frozen_indexers_are_refused_unless_only_watched():
    model = get_peft_model(learner(), LoraConfig(r=2, target_modules=["q_b_proj"])).train()
    with pytest.raises(RuntimeError, match="give their projections adapters"):
        model(**batch())
    assert patch(model, indexer_loss="sparse", indexer_loss_weight=0)(**batch()).indexer_loss > 0


def test_a_head_that_learns_on_a_frozen_decoder_is_told_too():
    model, inputs = learner(), batch()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("indexer" in name)
    assert not model(**inputs).logits.requires_grad
    with pytest.raises(RuntimeError, match="leaves that loss out"):
        torch.nn.Linear(32, 1)(model.model(inputs["input_ids"]).last_hidden_state).sum().backward()


def test_a_loop_that_never_calls_train_is_told_too():
    with pytest.raises(RuntimeError, match="leaves that loss out"):
        learner().eval()(**batch()).logits.sum().backward()


@pytest.mark.parametrize("earlier", ["mixed precision", "TRL"])
def test_the_loss_can_be_turned_on_after_a_trainer_has_wrapped_the_forward(earlier):
    model, inputs = learner(None), batch()
    if earlier == "TRL":
        add_fused_lm_head(model)
    else:
        model.forward = MethodType(convert_outputs_to_fp32(torch.autocast("cpu")(model.forward.__func__)), model)
    for stage in ("sparse", None, "dense"):
        found = gradients(patch(model, indexer_loss=stage), **inputs)
        assert any("indexer" in name for name in found) == (stage is not None)
        assert_close(found["loss"], learner(stage)(**inputs).loss, rtol=0.01, atol=0)
    if earlier == "TRL":
        assert_close(gradients(model, **inputs, fused_lm_head=True), found)


@pytest.mark.parametrize("is_compiled", [False, True])
@repeats("the same in eager code", lambda is_compiled: is_compiled)
def test_a_head_of_ones_own_adds_the_loss_or_is_told_to(is_compiled):
    model, tokens = learner("dense"), batch()["input_ids"]
    decoder = compiled(model.model, []) if is_compiled else model.model
    outputs = decoder(tokens, use_cache=False)
    assert_close(model.lm_head(outputs.last_hidden_state), model(tokens).logits)
    (outputs.last_hidden_state.sum() + outputs.indexer_loss).backward()
    assert model.model.layers[0].self_attn.indexer.wk.weight.grad.any()
    with pytest.raises(RuntimeError, match="leaves that loss out"):
        decoder(tokens, use_cache=False).last_hidden_state.sum().backward()


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
def test_accumulation_does_not_change_the_gradient_of_a_packed_row(kind):
    model = learner(kind=kind)

    def flattened(samples):
        inputs = {name: [value for each in samples for value in each[name]] for name in ("input_ids", "labels")}
        inputs["position_ids"] = [place for each in samples for place in range(len(each["labels"]))]
        return gradients(model, **{name: torch.tensor([row]) for name, row in inputs.items()}, num_items_in_batch=28)

    assert_close(flattened(SAMPLES), tree_map(lambda *parts: sum(parts), *(flattened([each]) for each in SAMPLES)))
