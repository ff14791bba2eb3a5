# Each device has four shares, and a claim or a limit gets one unless it asks for more.
shares: 4
