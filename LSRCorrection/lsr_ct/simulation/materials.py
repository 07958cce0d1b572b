"""How strongly a few materials attenuate X-rays. Free of torch.

The values are total cross sections from the tables of Elam, Ravel and Sieber (Radiat Phys Chem 2002), as xraydb 4.6.2
gives them, mixed by the mass fractions noted below.
"""

KEV = (25, 35, 45, 55, 65, 75, 85, 95, 105, 115, 125, 135, 145)
"""The middle of each 10 keV band."""

# fmt: off
ATTENUATION_PER_MM = {
    "water": (0.05082, 0.03075, 0.02436, 0.02149, 0.01987, 0.01879, 0.01799,
              0.01735, 0.01681, 0.01635, 0.01593, 0.01556, 0.01521),
    # Cortical, 1.92 g/ml: O 43.5, Ca 22.5, C 15.5, P 10.3, N 4.2, H 3.4, S 0.3, Mg 0.2, Na 0.1
    "bone": (0.4144, 0.174, 0.09963, 0.06913, 0.05411, 0.04569, 0.04047,
             0.03697, 0.03447, 0.03258, 0.0311, 0.02989, 0.02888),
    # 2.699 g/ml
    "aluminium": (0.4954, 0.2077, 0.1205, 0.08506, 0.06763, 0.05784, 0.05173,
                  0.0476, 0.04461, 0.04234, 0.04053, 0.03903, 0.03777),
    # 4.43 g/ml: Ti 90, Al 6, V 4
    "titanium": (3.552, 1.365, 0.6834, 0.4057, 0.2717, 0.1989, 0.1557,
                 0.1282, 0.1097, 0.09681, 0.08737, 0.08024, 0.0747),
    # 8.0 g/ml: Fe 65.5, Cr 17, Ni 13, Mo 2.5, Mn 2
    "steel": (11.54, 4.477, 2.219, 1.286, 0.8318, 0.5845, 0.4379,
              0.3451, 0.2834, 0.2404, 0.2095, 0.1864, 0.1688),
    # 8.3 g/ml: Co 66, Cr 28, Mo 6
    "cobalt-chrome": (12.98, 5.067, 2.517, 1.457, 0.9395, 0.657, 0.4893,
                      0.3832, 0.3125, 0.2634, 0.228, 0.2017, 0.1816),
    # 11.5 g/ml: Hg 45, Ag 30, Sn 15, Cu 10
    "amalgam": (31.14, 23.96, 12.27, 7.213, 4.636, 3.185, 5.432,
                4.081, 3.162, 2.514, 2.042, 1.688, 1.418),
    # 19.3 g/ml
    "gold": (85.13, 35.47, 18.42, 10.94, 7.117, 4.954, 15.06,
             11.34, 8.796, 6.988, 5.664, 4.669, 3.905),
    # ZrO2, 6.0 g/ml
    "zirconia": (18.05, 7.325, 3.699, 2.142, 1.365, 0.9349, 0.6771,
                 0.5131, 0.4036, 0.3275, 0.2729, 0.2326, 0.2021),
    # Contrast agent as it is injected: water with 0.3 g/ml of iodine
    "contrast": (0.4686, 0.9667, 0.5122, 0.3084, 0.2034, 0.1439, 0.1076,
                 0.08404, 0.06809, 0.05687, 0.0487, 0.0426, 0.03792),
}
# fmt: on

METALS = ("titanium", "steel", "cobalt-chrome", "amalgam")

MU_WATER_PER_MM = 0.0193
"""At 70 keV, the energy for which a clean volume's HU are taken to hold."""
BONE_TO_WATER = 2.56
"""Cortical bone's attenuation relative to water at that energy."""
