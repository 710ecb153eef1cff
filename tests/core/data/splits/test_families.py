import random
from itertools import pairwise

import pytest

from rlhf_core.data.records import Message, PromptRow
from rlhf_core.data.splits.families import find_families
from rlhf_core.data.splits.near_duplicates import near_duplicates

WORDS = [f"word{number}" for number in range(3000)]
HAN = [chr(0x4E00 + number) for number in range(3000)]


def families(prompts):
    return find_families([PromptRow(prompt) for prompt in prompts])


def text(seed, length, words=WORDS, space=" "):
    return space.join(random.Random(seed).choices(words, k=length))


@pytest.mark.parametrize("count", [10, 400])
@pytest.mark.parametrize(("words", "space"), [(WORDS, " "), (HAN, "")], ids=["spaced", "unspaced"])
@pytest.mark.parametrize("template", ["{long} {question}", "{question} {long}", "{long} {question} {other}"])
def test_a_shared_template_joins_nothing_and_hides_no_near_duplicate(template, words, space, count):
    questions = [text(number, 14, words, space) for number in range(count)]
    questions.append(questions[0] + space + words[0])
    parts = {"long": text("long", 200, words, space), "other": text("other", 50, words, space)}
    found = families(template.format(question=question, **parts) for question in questions)
    assert found == [[0, count], *([index] for index in range(1, count))]


def test_templates_within_a_template_are_set_aside_too():
    prompts = [f"{text('all', 100)} {text(f'task {number % 4}', 100)} {text(number, 6)}" for number in range(200)]
    assert len(families(prompts)) == 200


def test_a_few_questions_on_one_passage_are_related():
    on_a_passage = [f"{text('passage', 200)} {text(number, 8)}" for number in range(5)]
    assert families([*on_a_passage, *(text(number, 20) for number in range(50))])[0] == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("prompt", "ending", "other"),
    [
        ("请帮我写一封简短而友好的邮件给邻居，说说昨天晚上花园里的噪音", "，谢谢。", "明天北京的天气怎么样"),  # noqa: RUF001
        ("昨夜の庭の騒音について隣人に短くて丁寧な手紙を書いてください", "ね。", "明日の東京の天気はどうですか"),
        ("ช่วยเขียนจดหมายสั้นๆถึงเพื่อนบ้านเรื่องเสียงดังในสวนเมื่อคืนนี้", "ครับ", "พรุ่งนี้อากาศเป็นอย่างไร"),
        ("कल रात बगीचे के शोर के बारे में मेरे पड़ोसी को एक छोटा पत्र लिखिए", " धन्यवाद।", "कल दिल्ली का मौसम कैसा रहेगा"),
    ],
)
def test_near_duplicates_are_found_in_any_script(prompt, ending, other):
    assert families([prompt, other, prompt + ending]) == [[0, 2], [1]]


@pytest.mark.parametrize("similarity", [0.5, 0.8])
def test_looking_up_rare_pairs_finds_what_comparing_all_would(similarity):
    draw = random.Random(0)
    texts = [text(number // 3, 12 + number // 3 % 20, WORDS[:40]).split() for number in range(150)]
    for words in texts:
        words[draw.randrange(len(words))] = draw.choice(WORDS[:40])
    pairs = [set(pairwise(words)) for words in texts]
    expected = {
        frozenset((i, j))
        for i in range(len(texts))
        for j in range(i)
        if len(pairs[i] & pairs[j]) >= similarity * len(pairs[i] | pairs[j])
    }
    assert expected and set(map(frozenset, near_duplicates(texts, similarity))) == expected


def chat(*turns):
    return tuple(Message(("user", "assistant")[number % 2], turn) for number, turn in enumerate(turns))


@pytest.mark.parametrize(("opening", "lone"), [("Hi", "hi!"), ("Good morning", "good morning."), ("你好", "你好。")])
def test_a_greeting_does_not_join_the_chats_that_open_with_it(opening, lone):
    chats = [chat(opening, "How can I help?", text(number, 12)) for number in range(300)]
    assert len(families([*chats, lone])) == 301


def test_documents_in_the_system_turn_tell_prompts_apart_and_a_few_personas_do_not():
    documents = [(Message("system", text(number, 80)), Message("user", "Sum it up.")) for number in range(300)]
    assert len(families(documents)) == 300
    personas = [(Message("system", text(-role, 20)), *chat(text(n, 12))) for n in range(100) for role in (1, 2, 3)]
    assert {len(family) for family in families(personas)} == {3}


@pytest.mark.parametrize("count", [20, 21, 60])
def test_light_edits_of_one_prompt_stay_together_however_many(count):
    edits = [f"{text('edited', 40)} {word}" for word in WORDS[:count]]
    assert families([*edits, *(text(number, 20) for number in range(200))])[0] == list(range(count))
