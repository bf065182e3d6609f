"""Beginnings for the model to continue when calibration is given no text. They are model-written.

Every stretch of eight mixes reference prose, stories or talk, code, and another language.
"""

OPENINGS = (
    "The city of Trieste grew from a small port in 1719, when",
    "Photosynthesis in marine algae differs from that of land plants. In 1932, researchers at",
    '"You cannot mean to go tonight," said Mrs. Harrow, putting down the lamp.',
    "The 1987 season was the club's worst in forty years. It finished 14th, with 31 points, and its manager",
    'import os\nimport sys\n\n\nclass Inventory:\n    """Tracks stock across warehouses."""\n\n    def __init__(self',
    "Under Article 12 of the treaty, each member state must",
    "Die Geschichte der Stadt Lübeck beginnt im Jahr 1143, als",
    "Order 48213 was shipped on 3 March 2021 to account 7730-1954. The invoice lists the following items:",
    "Marguerite Delacroix (1871-1944) was a French chemist and inventor, known for",
    "A compiler translates a program in several passes. The first,",
    "Interviewer: How did you get started in this line of work?\nGuest:",
    "WASHINGTON, June 4 - Lawmakers on Tuesday approved a $2.3 billion plan to",
    "长江是中国最长的河流，它发源于",
    "The siege began in the spring of 1453. According to later chroniclers,",
    "// Parses a request and returns its headers.\nfunction parseHeaders(request) {\n  const",
    "The album was recorded in London between May and August 1974, and",
    "Hurricane Odile formed off the coast of Africa on September 9 and",
    "It was past midnight when the train stopped, and nobody could tell us why. I",
    "Inflation is usually measured with a price index. Economists disagree about",
    "La Révolution industrielle a transformé la vie des campagnes. Au début du XIXe siècle,",
    "Patients with type 2 diabetes were assigned at random to two groups (n = 412 and n = 398).",
    "#include <stdio.h>\n#include <stdlib.h>\n\ntypedef struct node {",
    "The game follows a young courier named Ilsa, who must cross",
    "Theorem. Every bounded sequence of real numbers has a convergent subsequence.\nProof.",
    "The cathedral's north tower, completed in 1310, is 87 metres high. It",
    "Dear Mr. Okafor,\n\nThank you for your letter of 12 October. I am sorry to say that",
    "El río Amazonas atraviesa varios países de América del Sur y",
    "The grey heron is a wading bird found across Europe and Asia. Adults weigh",
    "def merge_intervals(intervals: list[tuple[int, int]]) -> list[tuple[int, int]]:\n",
    "Stoic philosophers held that virtue is the only good. Their critics, among them",
    "Москва была впервые упомянута в летописи в 1147 году. В то время",
    '{"id": 90417, "name": "Harbour View", "rooms": [{"number": 204, "price":',
)
