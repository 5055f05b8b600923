// The chip that is being compiled for. docs/internals/gfx950.md lists what sets the two apart.
#pragma once

namespace sparge::attention {

#ifdef __gfx950__
constexpr bool kGfx950 = true;
#else
constexpr bool kGfx950 = false;
#endif

} // namespace sparge::attention
