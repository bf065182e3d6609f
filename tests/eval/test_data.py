"""A file saved another way gives the clean file's questions, or a message with the cause and the line."""

import csv
import gzip
import io
import json

import pyarrow.parquet
import pytest

import kvcompress as kvc
from kvcompress.eval.data import Passage, Question

FIRST, SECOND = 'He said: "No; never", then\nleft.\u2028Café | 東京', "Second."
RECORDS = [
    {"id": "007", "context": FIRST, "question": "What, then?", "answers": ["left", "he left"]},
    {"id": "b", "context": SECOND, "question": "Null?", "answers": []},
    {"id": "c", "context": FIRST, "question": "Which?", "answers": ["[1]"]},
]
EXPECTED = [
    Passage(FIRST, (Question("007", "What, then?", ("left", "he left")), Question("c", "Which?", ("[1]",)))),
    Passage(SECOND, (Question("b", "Null?", ()),)),
]


def table(separator=",", names=None, cell=json.dumps):
    buffer = io.StringIO()
    rows = [[*list(record.values())[:3], cell(record["answers"])] for record in RECORDS]
    csv.writer(buffer, delimiter=separator, lineterminator="\n").writerows([names or list(RECORDS[0]), *rows])
    return buffer.getvalue()


def lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def like_datasets(answers):
    return f"{{'text': array({answers!r},\n      dtype=object), 'answer_start': array([1, 2], dtype=int32)}}"


HUB = [record | {"answers": {"text": record["answers"], "answer_start": []}} for record in RECORDS]
QAS = [{**record, "answers": [{"text": text} for text in record["answers"]]} for record in RECORDS]
PARAGRAPHS = [{"context": qa.pop("context"), "qas": [qa | {"is_impossible": not qa["answers"]}]} for qa in QAS]
TEXTS = {
    "squad": json.dumps({"version": "2", "data": [{"title": "T", "paragraphs": PARAGRAPHS}]}, indent=1),
    "records": json.dumps(HUB),
    "wrapped records": json.dumps({"data": HUB}),
    "columns": json.dumps({name: {str(n): record[name] for n, record in enumerate(RECORDS)} for name in RECORDS[0]}),
    "lines": lines(HUB).replace("\n", "\n\n"),
    "longbench": lines(
        {"_id": r["id"], "input": r["question"], "context": r["context"], "answers": r["answers"]} for r in RECORDS
    ),
    "csv": table(),
    "tsv": table("\t", cell=repr),
    "semicolons": "sep=;\n" + table(";", ["ID", " Passage", "Query ", "Gold Answer"]),
    "titled": "My questions, by context,,\n\n" + table(cell=like_datasets) + ",,,\n\n",
}
ENCODINGS = {
    "plain": str.encode,
    "marked CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("form", TEXTS)
@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_form_gives_the_same_questions(form, encoding, tmp_path):
    (tmp_path / "data").write_bytes(ENCODINGS[encoding](TEXTS[form]))
    assert kvc.read_questions(tmp_path / "data") == EXPECTED


def test_parquet_gives_them_too(tmp_path):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(HUB), tmp_path / "data")
    assert kvc.read_questions(tmp_path / "data") == EXPECTED
    (tmp_path / "data").write_bytes((tmp_path / "data").read_bytes()[:-9])
    with pytest.raises(kvc.InputError, match="damaged Parquet"):
        kvc.read_questions(tmp_path / "data")


def test_columns_can_be_named_and_the_limit_follows_the_file(tmp_path):
    (tmp_path / "data").write_text(table(names=["Nr", "Text", "Frage", "Antwort"]))
    columns = {"id": "nr", "question": "Frage", "answer": "Antwort"}
    assert kvc.read_questions(tmp_path / "data", columns=columns) == EXPECTED
    limited = kvc.read_questions(tmp_path / "data", columns=columns, limit=2)
    assert [question.id for passage in limited for question in passage.questions] == ["007", "b"]


def test_an_unquoted_tsv_keeps_its_quotation_marks(tmp_path):
    (tmp_path / "data").write_text('context\tquestion\tanswer\n"Go" he said\tWho?\t3\n')
    assert kvc.read_questions(tmp_path / "data") == [Passage('"Go" he said', (Question("1", "Who?", ("3",)),))]


HEADER, ROW = "context,question,answer\n", '{"context": "c", "question": "q", "answer": "a"}\n'


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no questions"),
        (HEADER, "has no questions"),
        ("a,b,c\n1,2,3\n", "line 1, taken for the header: none of 'a', 'b', 'c' is the context; name it with --column"),
        ("passage,text,question,answer\n", "each of 'passage', 'text' could be the context"),
        ("context,question,answer,answer\n", "each of 'answer', 'answer' could be the answers"),
        (HEADER + 'c,q,a\n"two\nlines",q,a\nc, with a comma,q,a\n', "line 5: it has 4 fields, but the header has 3"),
        (HEADER + "c,q\n", "line 2: it has 2 fields"),
        (HEADER + 'c,q,a\n"open,q,a\nc,q,a\n', "line 3: its quotation marks do not match"),
        (HEADER + "c,q,a\n" + HEADER, "line 3: it repeats the header"),
        (HEADER + "c,q,a\nc, ,a\n", "line 3: its question is empty"),
        (HEADER + "c,q,['a'\n", "line 2: its answers look like a list"),
        ('context\tquestion\tanswer\n"a\tq\ta\nb"\tq\ta\n', "line 3: it is a row, or part of a quotation"),
        (ROW + ROW[:20] + "\n" + ROW, "line [23]: it is not valid JSON"),
        (ROW + '{"context": "c", "question": "q"}\n', "line 2: none of .* is the answers"),
        (ROW + "[3]\n", r"line 2\[0\]: expected a record"),
        (ROW + ROW.replace('"a"}', '"a", "answer": "b"}'), "line 2: an object has the key 'answer' twice"),
        (
            '{"data": [{"paragraphs": [{"context": "c", "qas": [{"question": "q"}]}]}]}',
            r"data\[0\].paragraphs\[0\].qas\[0\]",
        ),
    ],
)
def test_a_fault_names_its_cause_and_its_line(text, message, tmp_path):
    (tmp_path / "data").write_text(text)
    with pytest.raises(kvc.InputError, match=message):
        kvc.read_questions(tmp_path / "data")


def squad_question(record):
    answers = [{"text": text, "answer_start": 3} for text in record["answers"]]
    guesses = {} if answers else {"plausible_answers": [{"text": "Second", "answer_start": 0}]}
    return guesses | {
        "question": record["question"],
        "id": record["id"],
        "answers": answers,
        "is_impossible": not answers,
    }


def longbench_record(record):
    fields = {"input": record["question"], "context": record["context"], "answers": record["answers"], "length": 9}
    return fields | {"dataset": "multifieldqa_zh", "language": "zh", "all_classes": None, "_id": record["id"]}


ARTICLES = [{"title": "T", "paragraphs": [{"qas": [squad_question(r)], "context": r["context"]}]} for r in RECORDS]
PUBLISHED = {
    "SQuAD 2": json.dumps({"version": "v2.0", "data": ARTICLES}),
    "SQuAD 2 from the Hub": json.dumps({"version": 2.0, "data": HUB}),
}


@pytest.mark.parametrize("form", PUBLISHED)
def test_the_other_fields_of_published_files_are_passed_over(form, tmp_path):
    (tmp_path / "data").write_bytes(PUBLISHED[form].encode())
    assert kvc.read_questions(tmp_path / "data") == EXPECTED


def test_a_longbench_file_is_read_as_it_is_published(tmp_path):
    (tmp_path / "data").write_bytes(lines(map(longbench_record, RECORDS[::2])).encode())
    (passage,) = kvc.read_questions(tmp_path / "data")
    found = [(question.id, question.text, question.answers, question.metric) for question in passage.questions]
    assert passage.context == FIRST
    assert found == [(r["id"], r["question"], tuple(r["answers"]), "chinese_f1") for r in RECORDS[::2]]


def test_records_of_a_query_a_passage_and_one_answer_are_numbered(tmp_path):
    (tmp_path / "data").write_text(lines({"query": q, "passage": SECOND, "answer": "it"} for q in ("Who?", "Why?")))
    questions = Question("1", "Who?", ("it",)), Question("2", "Why?", ("it",))
    assert kvc.read_questions(tmp_path / "data") == [Passage(SECOND, questions)]


@pytest.mark.parametrize("first_line", ["// exported today", "```json"])
def test_a_json_file_with_a_stray_first_line_is_not_taken_for_a_table(tmp_path, first_line):
    (tmp_path / "data.jsonl").write_text(first_line + '\n{"context": "a", "question": "b", "answer": "c"}\n')
    with pytest.raises(kvc.InputError, match="line 1: it is not valid JSON"):
        kvc.read_questions(tmp_path / "data.jsonl")
