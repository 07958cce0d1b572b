cmake_minimum_required(VERSION 3.20.6...3.28)

project(LSR)

# The catalogue's checks read each of these as one quoted literal.
set(EXTENSION_HOMEPAGE "https://github.com/OWNER/SlicerLSR#readme")
set(EXTENSION_CONTRIBUTORS "The LSR contributors")
set(EXTENSION_DESCRIPTION "Removes metal and truncation artifacts from CT volumes by latent space reconstruction. Needs no raw data and no graphics card.")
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
