import pytest

from rlhf_core.data.in_memory import preferences_from, prompts_from
from rlhf_core.data.privacy.redaction import Redactor, count_details, pseudonym
from rlhf_core.data.privacy.screening import Users

# The keys are put together here, so that no scanner takes this file for a leak.
DETAILS = {
    "EMAIL": [
        "kim@mail.test",
        "O'Hara+shop@sub.Mail.co.uk",
        "jürgen@bücher.de",
        "kim%40mail.test",
        "kim\\_lee@mail.test",
    ],
    "PHONE": ["+1 415 555 0101", "(555) 123-4567", "415.555.0101", "020 7946 0958", "+4915123456789", "06 12 34 56 78"],
    "CARD": [
        "4111 1111 1111 1111",
        "5555-5555-5555-4444",
        "378282246310005",
        "4111.1111.1111.1111",
        "4111  1111  1111  1111",
    ],
    "KEY": [
        "sk-" + "aB3" * 12,
        "AKIA" + "IOSFODNN7EXAMPLE",
        "hf_" + "aBc" * 11 + "d",
        "ghp_" + "a1" * 18,
        "xoxb-" + "1234567890-12345-abcdef",
        "-----BEGIN RSA " + "PRIVATE KEY-----\nMIIBOgIBAAJ/a+Z=\n-----END RSA PRIVATE KEY-----",
    ],
}


@pytest.mark.parametrize(("kind", "detail"), [(kind, one) for kind, details in DETAILS.items() for one in details])
@pytest.mark.parametrize("sentence", ["It is {}, thanks.", "请用{}联系我", '{{"value": "a\\n {}"}}'])
def test_each_kind_of_detail_is_replaced_and_nothing_around_it(kind, detail, sentence):
    assert Redactor().text(sentence.format(detail)) == sentence.format(f"[{kind}_1]")


@pytest.mark.parametrize(
    "text",
    [
        "Order 4155550101 came on 2024-05-12 10:30, or on 01.02.2024.",
        "I call about order 4155550101.",
        "0.12345678 of 1,234,567 (2019-2024), with 3.14159265358979323.",
        "Parcel 4111111111111112 is at 192.168.100.200, with ISBN 978-3-16-148410-0.",
        "npm install lodash@4.17.21, and see https://example.com/docs/2024/page?id=12345678",
        "(1234567 + 89) * 2 is not the sum of 100 200 3000, as logo@2x.png shows.",
        "Set API_KEY=your_key. It is commit 3f786850e387550fdab836ed7e6dc881de23001b.",
    ],
)
def test_what_a_conversation_needs_stays(text):
    assert Redactor().text(text) == text


@pytest.mark.parametrize(
    "text", ["{} is my phone", "call me about my order on {}", "my phone number, if you need it for delivery, is {}"]
)
def test_bare_digits_go_where_a_phone_is_spoken_of(text):
    assert Redactor().text(text.format(4155550101)) == text.format("[PHONE_1]")


def test_one_detail_has_one_stand_in_however_it_is_spelled_and_redacting_again_changes_nothing():
    redactor = Redactor()
    question = redactor.text("I am Kim@mail.test, not bo@mail.test. Call me on 4155550101.")
    reply = redactor.text("I will ring +1 (415) 555-0101 and write to kim@mail.test.")
    assert question == "I am [EMAIL_1], not [EMAIL_2]. Call me on [PHONE_1]."
    assert reply == "I will ring [PHONE_1] and write to [EMAIL_1]."
    assert Redactor().text(f"{question} Or cy@mail.test.") == f"{question} Or [EMAIL_3]."


def test_any_source_is_counted_and_may_ask_for_redaction():
    rows = [
        {
            "prompt": "I am kim@mail.test",
            "chosen": "Hi kim@mail.test",
            "rejected": "Hi",
            "annotator": voter,
            "note": voter,
        }
        for voter in ("ann@shop.test", "bo@shop.test")
    ]
    assert count_details(preferences_from(rows).records) == {"EMAIL": 6}
    (redacted,) = preferences_from(rows, redact=True).records
    assert (redacted.prompt, redacted.texts) == ("I am [EMAIL_1]", ("Hi [EMAIL_1]", "Hi"))
    assert [vote.voter for vote in redacted.votes] == [pseudonym("Ann@shop.test"), pseudonym("bo@shop.test")]
    assert "@" not in repr([redacted, prompts_from(rows, redact=True).records])


def test_erasing_a_user_keeps_others_votes_on_the_same_reply():
    rows = [{"prompt": "Hi", "response": "Hello", "thumb": 1, "user_id": user} for user in ("kim", "bo")]
    (kept,) = Users({pseudonym("Kim")}).without_theirs(preferences_from(rows).records)
    assert (len(kept.votes), kept.extra) == (1, {"user_id": "bo"})
