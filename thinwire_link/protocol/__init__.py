"""What both ends of a link share: frames, the handshake, and error feedback."""
