from prebake.files import FileInfo, absolute
from prebake.identity import unsigned


def test_a_new_signature_names_the_same_input_and_another_query_does_not():
    def key(query):
        return unsigned([FileInfo(absolute(f"https://example.org/d.jsonl?{query}"), 9, "etag")])

    assert key("id=1&X-Amz-Date=1&X-Amz-Signature=aa") == key("id=1&X-Amz-Date=2&X-Amz-Signature=bb")
    assert key("id=1&sig=aa") != key("id=2&sig=aa")
