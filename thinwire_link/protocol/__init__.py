"""What both ends of a link share: frames, the handshake, the channel, and error feedback."""
