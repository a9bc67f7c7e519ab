"""The counters of a commit. Workers sum them for Prometheus, and in Redis for the dashboard.

The keys are part of the stored format.

| Key | Counts |
|---|---|
| `("outcome", name)` | Messages |
| `("predicted", class)`, `("abstained", reason)` | Published predictions |
| `("served",)` | Both of those, since format 2 |
| `("labeled", "label" or "confirmation")` | Those that were scored |
| `("novel",)` | Those with a novelty above NOVELTY_THRESHOLD |
| `("replaced",)` | Labels that replaced what their id had taught with other features |
| `("recovered",)` | Waiting labels whose event a lookup found in Kafka |
| `("dead_letter", reason)` | Dead letters |
| `("scored", true class, predicted class)` | Scored labels; "" if no class was predicted |
| `("bin", "0".."9", "scored" or "correct")` | Scored labels in a calibration bin |
| `("bin", "0".."9", "confidence")` | The sum of their confidences, times CONFIDENCE_SCALE |
| `("baseline", "majority" or "last-label")` | Labels that a baseline predicted correctly |
| `("forgotten", "token" or "field" or "id")` | Evictions |
| `("drift",)` | Detected increases of the error rate |
"""

from collections import Counter

Counters = Counter[tuple[str, ...]]

CALIBRATION_BIN_COUNT = 10
BASELINES = ("majority", "last-label")
LABEL_SOURCES = ("label", "confirmation")
EVICTION_KINDS = ("token", "field", "id")
