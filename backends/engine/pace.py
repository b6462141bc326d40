"""How many tokens of prompts a step may take on while replies are being written."""

# Smaller steps would read prompts less efficiently, and larger ones make streams stall.
LONGEST_STEP_SECONDS = 0.5
# Below this, a step's time says little of its tokens, and prompts would hardly advance.
FEWEST_TOKENS = 32


class Pace:
    def __init__(self) -> None:
        self.seconds_per_token = self.last_step_seconds = 0.0

    @property
    def tokens_beside_streams(self) -> int:
        return max(FEWEST_TOKENS, int(LONGEST_STEP_SECONDS / max(self.seconds_per_token, 1e-9)))

    def learn(self, tokens: int, seconds: float) -> None:
        self.last_step_seconds = seconds
        if tokens >= FEWEST_TOKENS:
            latest = seconds / tokens
            self.seconds_per_token = (latest + (self.seconds_per_token or latest)) / 2
