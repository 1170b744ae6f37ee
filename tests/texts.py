"""Model-written texts, on which the accuracy of real models is measured."""

PARAGRAPHS = [
    "The harbour froze in the second week of January. Fishermen who had never missed a morning stood on the quay "
    "with their hands in their pockets, and argued about whether the ice would hold a sledge.",
    "To sort a list by insertion, take each element in turn and move it left until the one before it is no larger. "
    "The method is slow on long lists, but it is hard to beat on short ones that are nearly in order.",
    "Bread needs only flour, water, salt and time. A slow rise in a cool room gives more flavour than a quick one "
    "beside the stove, and a wet dough gives larger holes than a stiff one.",
    "The committee met on Tuesday and agreed to repair the roof before the autumn. The treasurer warned that this "
    "would leave nothing for the new windows, which were postponed for a third year.",
    "Light from the nearest star takes about four years to reach us. When we look at a distant galaxy, we see it as "
    "it was long before there were people, or mammals, or even trees on the Earth.",
]
SENTENCES = [sentence.strip() + "." for paragraph in PARAGRAPHS for sentence in paragraph.split(".") if sentence]
