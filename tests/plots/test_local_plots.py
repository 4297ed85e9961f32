import numpy as np
from independent import wavy
from matplotlib.figure import Figure

import jqr


def test_plots_show_the_results_on_the_given_axes():
    x, y = wavy(100)
    fit = jqr.local_quantile(x, y, [0.8, 0.2], 0.2)
    selection = jqr.select_bandwidth(x, y, 0.5, criterion="aicc")
    left, right = Figure().subplots(1, 2)
    assert fit.plot(left) is left and selection.plot(right) is right
    drawn = [line.get_ydata() for line in left.lines]
    np.testing.assert_allclose(drawn, fit.predict(left.lines[0].get_xdata())[::-1])
    assert right.lines[1].get_xydata().tolist() == [[selection.bandwidth, selection.scores.min()]]
