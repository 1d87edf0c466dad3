"""Small transformers and PEFT models, each with a function that finds its layers."""

import pytest

SIZE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def gpt2():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, vocab_size=50)
    return transformers.GPT2LMHeadModel(config), lambda model: model.transformer.h


def llama(**size):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SIZE | size, num_key_value_heads=1, vocab_size=50)
    return transformers.LlamaForCausalLM(config), lambda model: model.model.layers


def bert():
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(**SIZE, vocab_size=50)
    return transformers.BertForMaskedLM(config), lambda model: model.bert.encoder.layer


def vit():
    transformers = pytest.importorskip("transformers")
    config = transformers.ViTConfig(**SIZE, image_size=16, patch_size=4, hidden_dropout_prob=0.1)
    return transformers.ViTForImageClassification(config), lambda model: [
        module for module in model.modules() if type(module).__name__ == "ViTLayer"
    ]


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, lora_dropout=0.1, init_lora_weights=False)
    return peft.get_peft_model(
        llama()[0], config
    ), lambda model: model.base_model.model.model.layers


def save_with_a_tokenizer(model, folder):
    transformers = pytest.importorskip("transformers")
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({"_": 0, "?": 1, "the": 2, "self": 3, "return": 4}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
