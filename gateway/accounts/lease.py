"""What one request holds of its key's limits, in this gateway and in any that share its store."""

from gateway.accounts.limits import Account
from gateway.accounts.shared_limits import SharedLimits


class QuotaLease:
    def __init__(
        self, account: Account, shared: SharedLimits | None, id_: str, is_live: bool
    ) -> None:
        """A batch's line is not live: it has only the budget to keep to."""
        key = account.key
        has_limits = key.budget is not None or (is_live and (key.rpm or key.tpm or key.concurrency))
        self._shared = shared if has_limits else None
        self._account, self._id, self._is_live = account, id_, is_live
        self._is_running, self._reserved = False, 0
        # Its prompt is in the key's rate, perhaps from a model that then failed.
        self.is_rated = False

    def check(self, *, is_new: bool) -> None:
        """A request that goes on to a fallback is not new, and is not counted again."""
        if self._is_live and is_new:
            self._account.check_entry()
        else:
            self._account.check_funds()

    async def enter(self, *, is_new: bool) -> None:
        if self._is_live:
            self._is_running = True
            self._account.running += 1
            self._account.requests.add(is_new)
        if self._shared:
            await self._shared.enter(self._account, self._id, is_live=self._is_live, is_new=is_new)

    async def reserve(self, prompt: int, least: int, most: int) -> int:
        """See `Account.reserve`."""
        rated = (0 if self.is_rated else prompt) if self._is_live else None
        self.is_rated = True
        if self._shared:
            return await self._shared.reserve(self._account, self._id, rated, least, most)
        self._reserved = await self._account.reserve(rated, least, most)
        return self._reserved

    def count_written(self, tokens: int) -> None:
        if self._is_live:
            self._account.tokens.add(tokens)

    def leave(self) -> None:
        self._account.running -= self._is_running
        self._account.release(self._reserved)

    def end(self, *, has_entry: bool) -> None:
        """After the ledger has had any entry. That of a batch's line may have been dropped."""
        if self._shared:
            self._shared.leave(self._account, self._id, is_settled=has_entry and self._is_live)
