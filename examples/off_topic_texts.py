"""Find the texts that are least like the others, from their embeddings.

    python examples/off_topic_texts.py FILE

FILE is a Parquet file with a column `text` and a column `embedding`, a list of floats from any embedding model.
"""

import sys

import ptreedb

texts = ptreedb.connect().load("texts", sys.argv[1])
result = texts.outliers("knn_mean", columns=["embedding"], metric="cosine", k=10, top=5)
for row in result.arrow().to_pylist():
    # The row itself is its own nearest neighbor.
    nearest = texts.neighbors({"embedding": row["embedding"]}, 2, metric="cosine").arrow().to_pylist()[1]
    print(f"{row['outlier_score']:.2f}  {row['text']}")
    print(f"      nearest, at {nearest['distance']:.2f}: {nearest['text']}")
