#include "byte_products.h"
