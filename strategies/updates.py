"""The limit on the examples that a node may claim."""

from thinwire_link.common.records import MAX_EXAMPLES as MAX_EXAMPLES
