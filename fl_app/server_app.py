"""The ServerApp: it makes the run that its config describes."""

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

import clients
from fl_app.checkpoints import resumption
from fl_app.experiment.federated import experiment_of
from fl_app.server.run import ServerRun
from fl_app.server.sites import Site
from fl_app.server.tracking import TrackedRun

clients.configure_tensorflow()
app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    """Go from the settings to the data, the nodes, the strategy, the rounds and the results."""
    with TrackedRun(context.run_config).held() as tracked:
        experiment = experiment_of(tracked.config)
        resumption.check_data(tracked.folder, experiment.data)
        with (
            Site.of(experiment, grid, tracked).connected() as site,
            ServerRun(experiment, site, tracked) as run,
        ):
            run.start_or_resume()
            run.make_rounds()
            run.save_results()
            run.hand_over()
