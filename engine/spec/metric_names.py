"""The metrics that ``metrics=[...]`` takes by name, and whether a higher value of each is better."""

BUILT_IN = dict.fromkeys(
    (
        *("accuracy", "f1", "precision", "recall", "auroc", "average_precision", "matthews", "top5"),
        *("r2", "pearson", "spearman", "rouge", "reward_accuracy", "reward_margin"),
    ),
    True,
) | dict.fromkeys(("perplexity", "mse", "mae", "rmse"), False)
