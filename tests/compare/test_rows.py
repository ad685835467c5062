"""`diff` of a batch and its micro-batches, a padded copy, or a cached decoding step."""

import pytest

ACCUMULATION = """
    torch.manual_seed(1)
    embed, up, down = nn.Embedding(30, 16), nn.Linear(16, 32), nn.Linear(32, 5)
    optimizer = torch.optim.Adam([p for m in (embed, up, down) for p in m.parameters()], 1e-2)
    for ids in torch.randint(30, (3, 8, 6)):
        optimizer.zero_grad()
        parts = [ids]
        for part in parts:
            z = up(embed(part))
            a = F.silu(z)
            logits = down(a.cumsum(1))
            labels = part % 5
            loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten()) / len(parts)
            loss.backward()
        optimizer.step()
"""
LARGE = ("(3, 8, 6)", "(2, 600, 6)")  # more samples than get sums of their own
DECODING = """
    torch.manual_seed(1)
    embed, place = nn.Embedding(20, 16), nn.Embedding(8, 16)
    qkv, head = nn.Linear(16, 48), nn.Linear(16, 20)
    ids = torch.randint(20, (2, 7))
    def forward(ids, start=0, cache=None):
        positions = torch.arange(start, start + ids.shape[1])
        h = embed(ids) + place(positions)
        q, k, v = qkv(h).chunk(3, -1)
        if cache:
            k, v = torch.cat([cache[0], k], 1), torch.cat([cache[1], v], 1)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not cache)
        return head(h + mixed), (k, v)
    with torch.no_grad():
        last = forward(ids)[0][:, -1]
"""
CACHED = ("forward(ids)[0]", "forward(ids[:, 6:], 6, forward(ids[:, :6])[1])[0]")
PADDING = """
    torch.manual_seed(1)
    embed, qkv, head = nn.Embedding(20, 16), nn.Linear(16, 48), nn.Linear(16, 20)
    texts = [torch.randint(1, 20, (n,)) for n in (7, 3, 5)]
    def forward(ids):
        q, k, v = qkv(embed(ids)).chunk(3, -1)
        mask = (ids != 0).unsqueeze(-2)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        return head(mixed)
    with torch.no_grad():
        outputs = [forward(text[None]) for text in texts]
"""
PADDED = (
    "[forward(text[None]) for text in texts]",
    "forward(nn.utils.rnn.pad_sequence(texts, True))",
)


@pytest.mark.parametrize("size", [(), LARGE])
@pytest.mark.parametrize("parts", ["ids.chunk(2)", "ids.chunk(4)", "[ids[::2], ids[1::2]]"])
def test_micro_batches_agree_with_the_whole_batch(edited, parts, size):
    edited(ACCUMULATION, "[ids]", parts, before=size).assert_clean()
    edited(ACCUMULATION, parts, "[ids]", before=(*size, "[ids]", parts)).assert_clean()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("F.silu(z)", "F.silu(z * 1.1)"),
        ("F.silu(z)", "F.silu(z.roll(1, 1))"),
        ("F.silu(z)", "F.silu(2 * z - z.detach())"),
        ("part % 5", "part % 4"),
        (" / len(parts)", " / 1"),
    ],
)
def test_a_fault_among_micro_batches(edited, old, new):
    edited(ACCUMULATION, old, new, "[ids]", "ids.chunk(2)").assert_blamed()


def test_a_fault_among_micro_batches_that_are_too_large_for_rows(edited):
    texts = ("F.silu(z)", "F.silu(z * 1.1)", "[ids]", "ids.chunk(2)")
    edited(ACCUMULATION, *texts, before=LARGE).assert_blamed()


def test_a_micro_batch_that_is_left_out(edited):
    diagnosis = edited(ACCUMULATION, "[ids]", "ids.chunk(4)[:3]")
    diagnosis.assert_blamed("in the data")


def test_a_cached_decoding_step_agrees_with_the_whole_sequence(edited):
    edited(DECODING, *CACHED).assert_clean()


def test_a_wrong_position_in_a_cached_step(edited):
    diagnosis = edited(DECODING, *CACHED, ", 6, forward", ", 0, forward")
    diagnosis.assert_blamed(line="torch.arange(start")
    assert "padding" not in str(diagnosis)


def test_a_cache_that_is_joined_wrongly(edited):
    edited(DECODING, "[cache[0], k]", "[k, cache[0]]", *CACHED).assert_blamed("in another order")


def test_a_padded_batch_agrees_with_its_sequences(edited):
    edited(PADDING, *PADDED).assert_clean()


def test_padding_that_is_not_masked(edited):
    edited(PADDING, "attn_mask=mask", "attn_mask=None", *PADDED).assert_blamed()
