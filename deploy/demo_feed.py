"""Print the demo's messages indefinitely, as input for `stream-nb send -`."""

import json
import time

from stream_nb.demo.streams import generate_messages, load_image_segments

# A new prefix for each run; otherwise a restarted feed's messages would be duplicates.
id_prefix = int(time.time())
for _, message in generate_messages(load_image_segments()):
    print(json.dumps(message | {"id": f"{id_prefix}-{message['id']}"}))
