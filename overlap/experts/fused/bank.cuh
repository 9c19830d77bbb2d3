// A launch takes one bank of a rank's experts: its own, or the copies in its spare slots. It counts
// them from 0, and its `offsets` start at the first one's. But the sort has covered both banks.
#pragma once

// The sort's experts that come before the bank's, and all that are not in it. A launch that needs
// neither number leaves them at 0, and so shares its kernel with layers that have one bank.
#ifndef BEFORE
#define BEFORE 0
#endif
#ifndef BESIDE
#define BESIDE 0
#endif
