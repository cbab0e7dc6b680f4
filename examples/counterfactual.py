"""What would have to differ for a classifier to decide otherwise?

The data are scikit-learn's copy of the wine recognition set (Forina et al.): 178 wines of three
cultivars.
"""

from sklearn.datasets import load_wine
from sklearn.ensemble import GradientBoostingClassifier

import treeopt


def main() -> None:
    wines, cultivar = load_wine(return_X_y=True, as_frame=True)
    model = GradientBoostingClassifier(random_state=0).fit(wines, cultivar)
    wine = wines.iloc[[0]]
    print(f"The model assigns the first wine to cultivar {model.predict(wine)[0]}.")

    is_reassigned = treeopt.predicts(model, 1)
    is_confident = treeopt.prediction(model, output=1) >= 0.95
    questions = {
        "The nearest wine that it assigns to cultivar 1": (treeopt.distance(wine), [is_reassigned]),
        "The fewest changes that do so": (treeopt.changes(wine), [is_reassigned]),
        "The nearest plausible wine that is cultivar 1 with probability 0.95": (
            treeopt.distance(wine),
            [is_confident, treeopt.near(wines)],
        ),
    }
    for question, (objective, constraints) in questions.items():
        result = treeopt.optimize(objective, "min", data=wines, constraints=constraints)
        print(f"\n{question}:\n\n{result}")
        print(f"The model's own decision there: {model.predict(result.to_input())[0]}")


if __name__ == "__main__":
    main()
