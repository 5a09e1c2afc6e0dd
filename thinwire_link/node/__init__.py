"""A node's end of a link. `CompressionMod` puts it in front of a ClientApp."""
