"""Sound files, in the shapes in which people have them."""

import json

from tests.data.labelled import test_questions, test_tagged
from tests.data.sources.test_saved_forms import CLEAN


def _ending_in(*suffixes):
    forms = test_tagged.FORMS | test_questions.FORMS
    return {name: content for name, content in forms.items() if name.endswith(suffixes)}


TABLES = _ending_in(".csv", ".tsv") | {
    "texts.csv": CLEAN["csv"],
    "texts.tsv": CLEAN["tsv"],
    "excel.csv": '\ufeffsep=;\r\nReviews;;\r\n;;\r\nId;Review;Score\r\n1;"Long; dull.";1,5\r\n2;A joy.;4\r\n',
    "pandas.csv": ',text,label\n0,"It is fine, really.",1.0\n1,"Two\nlines ""here""",0.0\n2,It is not.,1.0\n',
    "typed.csv": '```csv\ntext, label\n"Good, and short.", pos\nToo long., neg\n```\n',
    "no_header.csv": "A man sings.,A man plays.,2.5\nIt rains.,It pours.,4.2\nGo home.,A cat sits.,0\n",
    "mrpc.tsv": 'Quality\t#1 ID\t#1 String\t#2 String\n1\t7\t"Yes , " he said .\tHe agreed .\n0\t9\tNo .\t"So\n',
    "numpy.csv": "id,tokens,ner_tags\n0,\"['Ann' \"\"'s\"\"\n 'dog']\",[1 0 0]\n1,['Go'],[0]\n",
    "typed_no_header.csv": 'I liked it a lot., pos\n"It was long, and dull.", neg\nWhat a joy., pos\n',
    "r.tsv": '"source"\t"target"\n"It is."\t"Es ist."\n"Go on."\t"Mach weiter."\n',
}
CONLL = _ending_in(".conll", ".txt", "numbered", "header.tsv") | {
    "treebank.conllu": "# sent_id = 1\n# text = im Haus\n"
    + "".join(
        "\t".join([number, word, "_", tag, tag, *"_____"]) + "\n"
        for number, word, tag in [
            ("1-2", "im", "_"),
            ("1", "in", "ADP"),
            ("2", "dem", "DET"),
            ("2.1", "x", "_"),
        ]
    )
    + "\n",
    "bioes.txt": "word pos ner\nAnn NNP B-PER\nLee NNP E-PER\nleft VBD O\n\nRome NNP S-LOC\n. . O\n",
}
_JSON = {
    name: json.loads(content) if isinstance(content, str) else content
    for name, content in _ending_in(".json", ".jsonl").items()
}
# A name that ends in .jsonl holds a record on each line.
JSON = json.loads(json.dumps(_JSON)) | {
    "pages.jsonl": [
        {"url": "a/b", "text": "It is so.\n🙂", "meta": {"n": 1}},
        {"url": "c", "text": "Not so."},
    ],
    "array.json": [{"source": ["It is."], "target": "Es ist.", "text": "It is.", "label": n} for n in (0, 1)],
    "wrapped.json": {"version": 1, "rows": [{"translation": {"en": "Go on.", "de": "Mach weiter."}}]},
}
EXAMPLES = [
    {"text": ["The café opens at nine."], "url": ["a/b"], "label": [1]},
    {"text": ["It is", "in two parts."], "weights": [0.5, 2.0], "label": [0]},
    {"tokens": ["Ann", "left"], "ner_tags": [1, 0], "text": ["Ann left"], "label": [-1]},
    {"question": ["Who?"], "context": ["Ann left."], "answers/text": ["Ann"], "answers/answer_start": [0]},
]
