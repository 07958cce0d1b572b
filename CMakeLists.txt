cmake_minimum_required(VERSION 3.20.6...3.28)

project(LSR)

# The catalogue's checks read each of these as one quoted literal.
set(EXTENSION_HOMEPAGE "https://github.com/OWNER/SlicerLSR#readme")
set(EXTENSION_CONTRIBUTORS "The LSR contributors")
set(EXTENSION_DESCRIPTION "Removes the streaks around metal implants from a CT scan, and fills in a body that was too large for the scanner's field, without raw data or a graphics card. For research only; after Kabelac et al., https://doi.org/10.1002/mp.17910 (the related US patent 8,233,586 concerns an iterative method that LSR does not use).")
set(EXTENSION_ICONURL "https://raw.githubusercontent.com/OWNER/SlicerLSR/main/LSR.png")
set(EXTENSION_SCREENSHOTURLS "https://raw.githubusercontent.com/OWNER/SlicerLSR/main/docs/images/result.png")
set(EXTENSION_DEPENDS "PyTorch")
set(EXTENSION_LICENSE_FILE "${CMAKE_CURRENT_SOURCE_DIR}/LICENSE")
set(EXTENSION_README_FILE "${CMAKE_CURRENT_SOURCE_DIR}/README.md")

find_package(Slicer REQUIRED)
include(${Slicer_USE_FILE})

add_subdirectory(LSRCorrection)

include(${Slicer_EXTENSION_GENERATE_CONFIG})
include(${Slicer_EXTENSION_CPACK})
