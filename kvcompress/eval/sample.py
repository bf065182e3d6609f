"""The demo's passage and questions. They are model-written, and all in them is invented."""

from kvcompress.eval.data import Passage, Question

_CONTEXT = """\
The Skerrow lighthouse stands on a granite reef eleven miles west of the fishing town of Port Ansel. Before it was \
built, the reef wrecked about three ships a year. The worst loss came in November 1851, when the steamer Halcyon \
sank with a cargo of copper, and the merchants of the town petitioned the government for a light.

The lighthouse was designed by the engineer Margaret Tolliver, who had earlier built the harbour wall. Work began in \
1854. The masons could land only at low tide and only in summer, so each block was cut on shore, numbered, and \
carried out by barge. A storm in the second year swept away the crane and the workers' hut, though nobody was hurt. \
The lamp was first lit in 1859. The tower is 47 metres tall, and its walls are three metres thick at the base.

At first the lamp burned whale oil. Its lens, which weighs four tons, was made in Paris and floats in a bath of \
mercury, so that a child can turn it with one finger. A clockwork motor drove it, and had to be wound every forty \
minutes through the night. In fog the keepers rang a bronze bell, until a steam horn replaced it in 1902.

Three keepers lived in the tower at a time, each for six weeks. They grew onions in boxes on the gallery and kept a \
cat named Admiral. The longest-serving keeper was Owen Pryce, who stayed for thirty-one years and filled nineteen \
notebooks with records of the birds that passed. Scientists still use the notebooks to study how migration has \
changed.

The light was automated in 1988, and the last keepers left by helicopter. Today it is powered by solar panels and \
can be seen from twenty-four miles away. The keepers' cottages on the mainland are now a museum, where visitors can \
see the old bell, the clockwork and a model of the barge. Boats take tourists around the reef from May to September, \
mostly to see the colony of grey seals that breeds there."""

_QUESTIONS = (
    ("Who designed the lighthouse?", "Margaret Tolliver"),
    ("How tall is the tower?", "47 metres"),
    ("What did the lamp burn at first?", "whale oil"),
    ("Where was the lens made?", "Paris"),
    ("What was the name of the cat?", "Admiral"),
    ("When was the light automated?", "1988"),
)

SAMPLE = Passage(_CONTEXT, tuple(Question(str(n), text, (answer,)) for n, (text, answer) in enumerate(_QUESTIONS, 1)))
