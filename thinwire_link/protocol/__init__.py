"""What both ends of a link share: its settings, replicas, frames and error feedback."""
