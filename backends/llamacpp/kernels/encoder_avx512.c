#include "encoder.c"
