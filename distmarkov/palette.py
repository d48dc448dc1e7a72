"""The colours used by both figures and molecular viewer scripts."""

# Okabe and Ito's palette, which is distinguishable with colour vision deficiency.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
MUTED_COLOR = "#8C8C8C"
