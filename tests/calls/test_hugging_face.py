"""Rust passes text to a real tokenizer, that to the model, and reads a struct from its output."""

import dlbridge
import dlbridge_probe as probe
import torch
import transformers

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def test_a_tokenizer_and_its_model_are_plain_callbacks():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL)
    texts = ["Rust calls Python.", "Tensors cross without a copy, in both directions."]
    with torch.no_grad():
        expected = model(**tokenizer(texts, padding=True, return_tensors="pt")).last_hidden_state
        for rust in probe, dlbridge.load_module(probe.PLUGIN_PATH):
            torch.testing.assert_close(rust.encode_texts(tokenizer, model, texts), expected)
