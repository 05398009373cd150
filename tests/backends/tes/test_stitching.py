from hypothesis import given, strategies as st

from gridjobs.backends.tes.output import GAP, read_output


def reads(snapshots):
    """Return what is read from a server that keeps 10,000 bytes of each snapshot."""
    text, cursor = "", None
    for number, data in enumerate(snapshots, 1):
        task = {"logs": [{"logs": [{"stdout": data[-10_000:].decode(errors="replace")}]}]}
        chunk = read_output(task, cursor, ended=number == len(snapshots))
        text, cursor = text + chunk.data.decode(), chunk.cursor
    return text


def numbered(count, word="é雪"):
    return "".join(f"{word} {number}\n" for number in range(count)).encode()


@given(st.lists(st.integers(0, 9000), min_size=1, max_size=8), st.sampled_from(["é雪", "x" * 200, ""]))
def test_overlapping_tails_give_the_whole_output_once(steps, word):
    whole, ends = numbered(12_000 if len(word) < 9 else 400, word), [sum(steps[: n + 1]) for n in range(len(steps))]
    final = whole[: whole.index(b"\n", ends[-1]) + 1]
    assert reads([*(whole[:end] for end in ends), final]) == final.decode()


def test_a_gap_is_marked_at_the_start_and_in_the_middle():
    whole = numbered(5000)
    assert reads([whole]).startswith(GAP)
    before, after = reads([numbered(10), whole]).split(GAP)
    assert before == numbered(10).decode()
    assert whole.decode().endswith(after)


def test_repeated_lines_and_an_empty_reply_add_nothing():
    assert reads([b"x\n", b"x\nx\n", b"", b"x\nx\nx", b"x\nx\nx"]) == "x\nx\nx\n"


def test_executors_streams_and_retries_keep_their_own_lines():
    first = {"logs": [{"stdout": "a", "stderr": "b"}, {"stdout": "c\nhalf", "stderr": None}]}
    chunk = read_output({"logs": [first]}, None, ended=False)
    again = read_output({"logs": [first, {"logs": [{"stdout": "a"}]}]}, chunk.cursor, ended=True)
    assert (chunk.data, again.data) == (b"a\nb\nc\n", b"a\n")
