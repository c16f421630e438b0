"""`paceline validate`: finds the mistakes in manifests before they are applied."""
