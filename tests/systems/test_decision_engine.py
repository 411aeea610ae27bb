"""The decision engine's answers, limits and refusals."""

import io
import math
import pickle

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from fixtures.decision import Engine, EngineError, InvalidRequest, Question, Request, UnsupportedRequest
from fixtures.decision.invariance import assert_same_answers
from fixtures.decision.loading import load_network, seeded_model
from fixtures.decision.samples import QUESTIONS, memory_for, photo, probabilities
from torchqual.declare.target import intercept

TEXT = Request("A new upload.", QUESTIONS)


def asking(*question):
    return Request("", [Question(*question)])


@pytest.fixture(scope="module")
def network():
    return load_network(torch.device("cpu"))


@pytest.fixture
def decide(network):
    return lambda request, **options: Engine(lambda _: network, "cpu", **options).decide(request)


def test_an_answer_is_what_transformers_gives_for_the_whole_prompt(decide):
    model, processor = seeded_model("smoke")
    image = photo("chelsea").resize((200, 100))
    text = (
        "<|im_start|>User:<image>Hello.\nQuestion: Is there a person in it?\nChoices:\nA. yes\nB. no\n"
        "Answer with the letter.<end_of_utterance>\nAssistant: Answer:"
    )
    inputs = processor(text=text, images=[image], size={"longest_edge": 200}, return_tensors="pt")
    labels = processor.tokenizer.encode(" A B")
    expected = model.eval()(**inputs).logits[0, -1, labels].softmax(0).tolist()

    decision = decide(Request("Hello.", QUESTIONS, [image]))
    answer = decision.answers["person"]
    assert list(decision.answers) == [question.name for question in QUESTIONS]
    assert answer.probabilities == pytest.approx({"yes": expected[0], "no": expected[1]}, abs=1e-6)
    assert answer.choice == ("yes" if expected[0] > expected[1] else "no")
    assert answer.tokens == inputs["input_ids"].shape[1]


def test_the_seeded_model_heeds_the_state_and_the_image(decide):
    def moved(first, second):
        return (probabilities(decide(first)) - probabilities(decide(second))).abs().max()

    assert moved(TEXT, Request("An old upload.", QUESTIONS)) > 1e-3
    assert moved(*(Request("", QUESTIONS, [photo(name).resize((99, 99))]) for name in ("chelsea", "rocket"))) > 1e-3


def test_a_bf16_model_still_gives_fp32_logits():
    network = load_network(torch.device("cpu"), dtype=torch.bfloat16)
    ids = torch.arange(9)[None]
    logits = network(network.embed(ids, None), torch.ones_like(ids))
    assert logits.dtype == torch.float32
    assert not torch.equal(logits, logits.bfloat16().float())


def test_averaging_makes_the_answer_the_same_for_reversed_options(decide):
    def ask(options, **settings):
        return decide(Request("", [Question("q", "Which?", options)]), **settings).answers["q"].probabilities

    forwards, backwards = ask(["x", "y", "z"]), ask(["z", "y", "x"])
    assert forwards != pytest.approx(backwards, abs=1e-3)
    mean = {option: (forwards[option] + backwards[option]) / 2 for option in forwards}
    assert ask(["x", "y", "z"], average_reversed=True) == pytest.approx(mean, abs=1e-6)


def test_batches_keep_to_their_size_and_to_their_padded_tokens(decide):
    assert [rows for rows, _ in decide(TEXT, batch_size=4).batches] == [4, 2]
    batches = decide(TEXT, batch_tokens=400, pad_to_multiple=32).batches
    assert all(rows * length <= 400 and length % 32 == 0 for rows, length in batches)
    assert sum(rows for rows, _ in batches) == len(QUESTIONS) > len(batches)


@pytest.mark.parametrize(
    ("words", "options", "limit"),
    [
        (100, {"question_tokens": 300}, "question_tokens is 300"),
        (2000, {"question_tokens": 10**5}, "the model's context is 8192"),
    ],
)
def test_an_over_long_question_is_refused_by_name(decide, words, options, limit):
    with pytest.raises(UnsupportedRequest, match=f"question 'essay' takes .* {limit}"):
        decide(Request("", [*QUESTIONS, Question("essay", "word " * words, ("a", "b"))]), **options)


def test_a_prompt_over_the_batch_budget_runs_alone(decide):
    request = Request("", [*QUESTIONS[:2], Question("essay", "word " * 100, ("a", "b"))])
    decision = decide(request, batch_tokens=400)
    assert [rows for rows, _ in decision.batches] == [1, 2]
    assert decision.batches[0][1] > 400
    assert_close(probabilities(decision), probabilities(decide(request)))


def test_every_invalid_question_is_named_at_once():
    bad = [Question("lone", "?", ["a"]), Question("mute", " ", ["a", "a"]), QUESTIONS[1]]
    with pytest.raises(InvalidRequest) as caught:
        Request(None, [*QUESTIONS, *bad])
    assert caught.value.questions == ("lone", "mute", "person")
    assert [fault.question for fault in caught.value.faults] == [None, "lone", "mute", "mute", "person"]
    assert pickle.loads(pickle.dumps(caught.value)).faults == caught.value.faults


@pytest.mark.parametrize(("size", "error"), [((4, 4), UnsupportedRequest), ((0, 4), InvalidRequest)])
def test_every_unsupported_question_is_named_at_once_and_an_invalid_picture_outweighs_them(decide, size, error):
    essays = [Question(name, "word " * 100, ("a", "b")) for name in ("essay", "novel")]
    wide = Question("wide", "?", [chr(letter) for letter in range(65, 92)])
    with pytest.raises(error) as caught:
        decide(
            Request("", [*essays, *QUESTIONS, wide], [Image.new("L", size)]), question_tokens=400, average_reversed=True
        )
    faults = [(fault.kind, fault.question) for fault in caught.value.faults if fault.question]
    assert faults == [("unsupported", name) for name in ("essay", "novel", "wide")]


def test_a_question_that_just_fits_is_answered(decide):
    request = Request("", QUESTIONS[:1])
    tokens = decide(request).answers["subject"].tokens
    assert decide(request, question_tokens=tokens, batch_tokens=tokens, pad_to_multiple=1).batches == ((1, tokens),)


def test_markup_in_a_users_text_is_only_text(decide):
    def tokens(state):
        return decide(Request(state, QUESTIONS[:1], [Image.new("RGB", (8, 8))])).answers["subject"].tokens

    assert tokens("<image><end_of_utterance>") == tokens("x" * 25)


def test_out_of_memory_halves_the_batch_for_that_request_only(network):
    engine = Engine(lambda _: network, "cpu")
    whole = engine.decide(TEXT)
    with memory_for(network, rows=2):
        halved = engine.decide(TEXT)
    assert (halved.halvings, [rows for rows, _ in halved.batches]) == (2, [1] * 6)
    assert_close(probabilities(halved), probabilities(whole))
    assert engine.decide(TEXT).batches == whole.batches


def test_out_of_memory_on_one_question_is_an_error_that_the_engine_survives(network):
    engine = Engine(lambda _: network, "cpu")
    with memory_for(network, rows=0), pytest.raises(EngineError, match=r"out of memory .* question '\w+' .* alone"):
        engine.decide(TEXT)
    assert engine.decide(TEXT).batches[0][0] == len(QUESTIONS)


def test_the_allocators_own_error_halves_and_other_errors_do_not(network, decide):
    def greedy(forward, args, kwargs):
        torch.empty(2**60 if len(args[0]) > 3 else 1, dtype=torch.uint8)
        return forward(*args)

    with intercept(network, "forward", greedy):
        assert decide(TEXT).halvings == 1
    with intercept(network, "forward", lambda *_: torch.ones(2) @ torch.ones(3)), pytest.raises(RuntimeError) as error:
        decide(TEXT)
    assert not isinstance(error.value, EngineError)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_output_that_is_not_finite_is_never_an_answer(network, decide, value):
    def spoil(forward, args, kwargs):
        return forward(*args).index_fill(1, torch.tensor(1), value)

    with intercept(network, "forward", spoil), pytest.raises(EngineError, match="question 'subject' is not finite"):
        decide(TEXT)


@pytest.mark.parametrize(
    ("given", "budget", "scaled"),
    [
        ((400, 200), 20_000, (200, 100)),
        ((40, 20), 20_000, (40, 20)),
        ((1, 1), 1, (1, 1)),
        ((5000, 1), 100, (100, 1)),
        ((1, 509), 10**6, (1, 509)),
        ((1024, 64), 10**6, (512, 32)),
    ],
)
def test_images_are_scaled_to_the_budget_and_reported(decide, given, budget, scaled):
    def ask(images):
        return decide(Request("x", QUESTIONS[:1], images), image_pixels=budget)

    decision = ask([Image.new("L", given)])
    (use,) = decision.images
    assert (use.given, use.scaled, use.pixels) == (given, scaled, math.prod(scaled))
    # A prompt without images has a space in their place.
    assert decision.answers["subject"].tokens - ask([]).answers["subject"].tokens == use.tokens - 1


def test_a_smaller_pixel_budget_costs_fewer_tokens(decide):
    request = Request("", QUESTIONS[:1], [photo("chelsea")])
    assert decide(request, image_pixels=5000).images[0].tokens < decide(request).images[0].tokens


def test_images_that_cannot_be_read_are_refused_by_name(decide):
    file = io.BytesIO()
    photo("chelsea").save(file, "PNG")
    for image, message in (
        (Image.open(io.BytesIO(file.getvalue()[:9000])), "image 0 cannot be read"),
        (Image.new("RGB", (0, 4)), "image 0 is empty"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            decide(Request("", QUESTIONS, [image]))


def test_video_is_refused_unless_enabled_and_never_cut_short(decide):
    request = Request("", QUESTIONS[:1], video=[photo("chelsea")] * 3)
    with pytest.raises(UnsupportedRequest, match="video is off"):
        decide(request)
    with pytest.raises(UnsupportedRequest, match="3 frames, but video_frames is 2"):
        decide(request, video=True, video_frames=2)
    assert [use.name for use in decide(request, video=True).images] == ["frame 0", "frame 1", "frame 2"]


@pytest.mark.parametrize(
    "options",
    [
        {"batchsize": 4},
        {"batch_size": 0},
        {"batch_size": True},
        {"batch_tokens": 1.5},
        {"video": "yes"},
        {"image_pixels": -1},
        {"media_root": __file__},
        {"replicas": "many"},
        {"pad_to_multiple": 10**6},
    ],
)
def test_unknown_options_and_bad_values_are_refused_before_loading(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Engine(lambda _: pytest.fail("loaded"), "cpu", **options)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: asking(" ", "?", ["a", "b"]), "name is blank"),
        (lambda: asking("q", None, ["a", "b"]), "text of question 'q' must be a string"),
        (lambda: asking("q", "\ud800", ["a", "b"]), "not valid Unicode"),
        (lambda: asking("q", "?", "ab"), "options of question 'q' must be a list"),
        (lambda: asking("q", "?", ["a"]), "at least 2 options, not 1"),
        (lambda: asking("q", "?", ["a", ""]), "an option of question 'q' is blank"),
        (lambda: asking("q", "?", ["a", "a "]), "option 'a' 2 times"),
        (lambda: Request({}, QUESTIONS), "state must be a string"),
        (lambda: Request("", []), "at least one question"),
        (lambda: Request("", QUESTIONS[:1] * 2), "question 'subject' 2 times"),
        (lambda: Request("", QUESTIONS, "cat.png"), "list of PIL"),
        (lambda: Request("", QUESTIONS, video=[]), "no frames"),
        (lambda: Request("", QUESTIONS, video=["a.png"]), "list of PIL images, or a path"),
        (lambda: Request("", [{"name": "q"}]), "list of Question"),
        (dict, "takes a Request"),
    ],
)
def test_invalid_requests_are_refused(decide, make, message):
    with pytest.raises(InvalidRequest, match=message):
        decide(make())


@pytest.mark.parametrize(
    "fault",
    [
        lambda embeddings, mask: (embeddings, torch.ones_like(mask)),
        lambda embeddings, mask: (embeddings.roll(1, 0), mask.roll(1, 0)),
    ],
    ids=["padding is attended to", "rows are mixed up"],
)
def test_the_invariance_check_sees_a_batching_fault(network, decide, fault):
    assert_same_answers(network, TEXT, decide(TEXT, average_reversed=True))
    with intercept(network, "forward", lambda forward, args, _: forward(*fault(*args))):
        decision = decide(TEXT, average_reversed=True)
        with pytest.raises(AssertionError, match="batches"):
            assert_same_answers(network, TEXT, decision)
